// Which kernel `scaled_dot_product_attention` takes. The checks in torch's header are torch's own. The others, and
// their order, follow transformers/cuda/sdp_utils.cpp for compute capability 8.0 and up. There is no cuDNN.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>

namespace host_cuda {

inline int compute_capability = 90;

inline int64_t head_size(const at::Tensor& x) { return x.sym_size(-1).guard_int(__FILE__, __LINE__); }

inline bool has_dtype(const sdp::sdp_params& call, std::vector<at::ScalarType> allowed) {
  return call.query.is_cuda() && sdp::check_tensor_dtype(call, allowed, false);
}

// These cards have too little shared memory for the backward pass of the widest heads.
inline bool lacks_shared_memory(const sdp::sdp_params& call) {
  int64_t size = head_size(call.query);
  bool is_small_card = (86 <= compute_capability && compute_capability <= 89) || compute_capability >= 120;
  return is_small_card && sdp::input_requires_grad(call) && size > 192 && (size <= 224 || call.dropout > 0);
}

inline bool flash_takes(const sdp::sdp_params& call) {
  return sdp::check_runtime_disabled_flash(call, false) && sdp::check_tensor_shapes(call, false) &&
         sdp::check_for_attn_mask(call, false) && has_dtype(call, {at::kHalf, at::kBFloat16}) &&
         head_size(call.query) <= 256 && head_size(call.query) == head_size(call.value) && !lacks_shared_memory(call) &&
         (!call.is_causal || call.query.sym_size(2) == call.key.sym_size(2)) &&
         sdp::check_batch_size_and_num_heads_dense<true>(call, false) &&
         sdp::check_nonzero_sequence_lengths_dense(call, false) && sdp::check_last_dim_stride_equals_1_dense<true>(call, false);
}

inline bool efficient_takes(const sdp::sdp_params& call) {
  auto is_aligned = [](const at::Tensor& x) { return head_size(x) > 0 && head_size(x) * x.itemsize() % 16 == 0; };
  return sdp::check_runtime_disabled_mem_efficient(call, false) && sdp::check_tensor_shapes(call, false) &&
         has_dtype(call, {at::kHalf, at::kBFloat16, at::kFloat}) && is_aligned(call.query) && is_aligned(call.value) &&
         sdp::check_batch_size_and_num_heads_dense<false>(call, false) &&
         sdp::check_nonzero_sequence_lengths_dense(call, false) && sdp::check_last_dim_stride_equals_1_dense<false>(call, false);
}

inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped) {
  sdp::sdp_params call{query, key, value, mask, dropout, causal, grouped};
  if (flash_takes(call)) return int64_t(sdp::SDPBackend::flash_attention);
  if (efficient_takes(call)) return int64_t(sdp::SDPBackend::efficient_attention);
  TORCH_CHECK(at::globalContext().userEnabledMathSDP(), "No available kernel. Aborting execution.");
  return int64_t(sdp::SDPBackend::math);
}

}  // namespace host_cuda
