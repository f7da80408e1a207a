#pragma once

#include "control.h"
#include "scratch_cache.h"

/// Gives a test the mock GPU with no counts, and takes back whatever that test did to it.
class FreshMock {
 public:
  FreshMock() { tensortap::mock::mock_gpu_reset_counters(); }
  ~FreshMock() { tensortap::mock::mock_gpu_restore(); }
  FreshMock(const FreshMock&) = delete;
  FreshMock& operator=(const FreshMock&) = delete;

 private:
  ScratchCache cache_;
};
