// Compiles the kernels with the real NVRTC. These tests need no GPU, but fail without NVRTC.

#include <array>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "catch.h"
#include "scratch_cache.h"
#include "tensortap/stats/cuda/compiler.h"

using namespace tensortap::detail;
namespace fs = std::filesystem;

namespace {

constexpr std::array float8_dtypes{DType::float8_e4m3fn, DType::float8_e4m3fnuz, DType::float8_e5m2,
                                   DType::float8_e5m2fnuz, DType::float8_e8m0fnu};

void check_compiles(DType dtype, int architecture) {
  const auto [cubin, log] = cuda::compile_kernels(dtype, architecture);
  CAPTURE(name_of(dtype), architecture, log);
  CHECK(cubin.starts_with("\177ELF"));
  CHECK(log.find("warning") == std::string::npos);
  for (const std::string kernel :
       {"summarize_one", "summarize_many", "count_bins", "count_digits", "choose_digits",
        "find_outliers", "sum_channels", "add_to_sketch"}) {
    CHECK(log.find("Function properties for " + kernel) != std::string::npos);
  }
  int reports = 0;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("spill") == std::string::npos) continue;
    CHECK_THAT(line, mentions(", 0 bytes spill stores, 0 bytes spill loads"));
    ++reports;
  }
  CHECK(reports >= 5);
}

std::string read_file(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

}  // namespace

TEST_CASE("the kernels compile with no spills for each architecture") {
  const DType dtype = GENERATE(DType::float32, DType::float64, DType::float16, DType::bfloat16);
  check_compiles(dtype, GENERATE(75, 80, 86, 89, 90, 100));
}

// These are the two architectures on which most float8 training runs.
TEST_CASE("the float8 kernels compile with no spills") {
  const DType dtype = GENERATE(from_range(float8_dtypes));
  check_compiles(dtype, GENERATE(90, 100));
}

// This takes another minute, so it runs only on request: test_nvrtc "[rest]".
TEST_CASE("the float8 kernels compile with no spills for older architectures", "[.][rest]") {
  const DType dtype = GENERATE(from_range(float8_dtypes));
  check_compiles(dtype, GENERATE(75, 80, 86, 89));
}

TEST_CASE("a GPU that NVRTC does not know is named") {
  CHECK_THROWS_WITH(cuda::compile_kernels(DType::float32, 20), mentions("sm_20"));
}

TEST_CASE("the kernels are compiled once, and again if their file is damaged") {
  const ScratchCache cache;
  const std::string cubin = cuda::cached_kernels(DType::float64, 90);
  REQUIRE(cubin.starts_with("\177ELF"));
  const std::vector<fs::path> files(fs::directory_iterator(cache.kernels()), {});
  REQUIRE(files.size() == 1);
  const std::string whole = read_file(files[0]);

  // Compiling again would rewrite the file.
  fs::last_write_time(files[0], fs::last_write_time(files[0]) - std::chrono::hours(1));
  const auto written = fs::last_write_time(files[0]);
  CHECK((cuda::cached_kernels(DType::float64, 90) == cubin));
  CHECK((fs::last_write_time(files[0]) == written));

  fs::resize_file(files[0], whole.size() / 2);
  CHECK((cuda::cached_kernels(DType::float64, 90) == cubin));
  CHECK((read_file(files[0]) == whole));
}
