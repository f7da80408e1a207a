#include <ATen/Context.h>
#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/_neg_view.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "each_isa.h"
#include "reference.h"
#include "samples.h"
#include "scripted_device.h"
#include "tensortap/torch/reducer.h"

using namespace tensortap::detail;
using namespace tensortap::test;

namespace {

/// Checks both the path for the CPU and the path for other devices.
void check_measured_as(const at::Tensor& tensor, const at::Tensor& dense) {
  CAPTURE(tensor.toString(), dense.sizes());
  REQUIRE(has_elements(tensor));
  CHECK_THAT(differences(Reducer().measure(tensor, all_reductions(), true), dense), none());
  Reducer staged({}, std::make_shared<ScriptedDevice>());
  CHECK_THAT(differences(finished(staged.measure(tensor, all_reductions(), true)), dense), none());
}

void check_only_shape(const at::Tensor& tensor, const std::vector<std::int64_t>& shape) {
  CHECK_FALSE(has_elements(tensor));
  CHECK(Reducer().measure(tensor, nullptr, false).shape == shape);
  CHECK_THROWS_WITH(Reducer().measure(tensor, nullptr, true), mentions("only its shape"));
  CHECK_FALSE(Reducer().summarize_on_host(tensor));
}

}  // namespace

TEST_CASE("a sparse embedding gradient counts as its dense form") {
  // Row 7 comes twice, and its two entries cancel in the first column.
  const at::Tensor rows = tensor_of({7, 2, 7}, at::kLong).view({1, 3});
  const at::Tensor values = tensor_of({1, 2, 0, -3, 5, HUGE_VAL, -1, 4, 0}).view({3, 3});
  at::Tensor dense = at::zeros({10, 3});
  dense[2].copy_(values[1]);
  dense[7].copy_(tensor_of({0, 6, 0}));
  const at::Tensor gradient = at::sparse_coo_tensor(rows, values, {10, 3});
  check_measured_as(gradient, dense);
  CHECK_FALSE(gradient.is_coalesced());
}

TEST_CASE("every sparse layout counts as its dense form") {
  const at::Tensor matrix = normal({8, 6}).sub(0.7).relu();
  matrix.select(1, 4).zero_();
  for (const at::Tensor& sparse :
       {matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_csc(),
        matrix.to_sparse_bsr({2, 3}), matrix.to_sparse_bsc({2, 2})}) {
    check_measured_as(sparse, matrix);
  }
  const at::Tensor images = matrix.view({2, 6, 2, 2}).clone();
  images.select(1, 1).zero_();
  for (const int sparse_dim : {1, 2, 4}) check_measured_as(images.to_sparse(sparse_dim), images);
  const at::Tensor batch = matrix.expand({2, 8, 6}).contiguous();
  check_measured_as(batch.to_sparse_csr(), batch);
  check_measured_as(at::zeros({4, 5}).to_sparse(), at::zeros({4, 5}));
}

TEST_CASE("a sparse tensor is reduced without its dense form") {
  constexpr std::int64_t side = 1'000'000;
  const at::Tensor huge = at::sparse_coo_tensor(tensor_of({1, 5, 2, 2}, at::kLong).view({2, 2}),
                                                tensor_of({3, -4}), {side, side});
  const auto request = shared_request({"l2", "median", "dead_units", "histogram"});
  const Result result = Reducer().measure(huge, request, false).result;
  CHECK(result.summary.zeros == side * side - 2);
  CHECK_THAT(result.summary.l2, WithinRel(5.0, 1e-6));
  CHECK(result.extras == std::vector{0, 0.999999});
}

TEST_CASE("lazy and opaque tensors are measured by their values") {
  const at::Tensor matrix = normal({5, 4}).mul(8).round().add(0.5);
  const at::Tensor parts = matrix.unsqueeze(-1).mul(tensor_of({3, 4}));
  check_measured_as(at::view_as_complex(parts).conj(),
                    at::view_as_complex(parts.mul(tensor_of({1, -1}))));
  check_measured_as(at::_neg_view(matrix), matrix.neg());
  check_measured_as(at::_efficientzerotensor({3, 2}, at::kFloat), at::zeros({3, 2}));
  check_measured_as(at::quantize_per_tensor(matrix, 0.5, 3, at::kQInt8), matrix);
  if (at::hasMKLDNN()) check_measured_as(matrix.to_mkldnn(), matrix);

  const c10::InferenceMode inference;
  check_measured_as(matrix.t().mul(1), matrix.t());
}

TEST_CASE("a nested tensor is measured by its elements") {
  const at::Tensor first = normal({2, 3}, 1);
  const at::Tensor second = normal({5, 3}, 2);
  const at::Tensor nested = at::_nested_tensor_from_tensor_list({first, second});
  check_measured_as(nested, at::cat({first, second}).view(-1));
  check_measured_as(nested.transpose(1, 2),
                    at::cat({first.t().reshape(-1), second.t().reshape(-1)}));
}

TEST_CASE("a tensor with no readable elements still has a shape") {
  const at::Tensor meta =
      at::empty({1U << 20U, 1U << 20U}, at::device(at::kMeta).dtype(at::kBFloat16));
  check_only_shape(meta, {1U << 20U, 1U << 20U});
  CHECK(Reducer().measure(meta, nullptr, false).dtype == DType::bfloat16);
  check_only_shape(at::empty({4}, at::kBits16), {4});
  check_only_shape(at::Tensor(), {});

  const at::Tensor freed = normal({3, 4});
  freed.storage().set_nbytes(0);
  check_only_shape(freed, {3, 4});

  const at::Tensor subclass = normal({2});
  subclass.unsafeGetTensorImpl()->set_python_dispatch(true);
  check_only_shape(subclass, {2});
}
