// Launches kernels from an AOTInductor package, through CUDA's driver and PyTorch's stable C API.
#ifndef COMPILE_ATTN_CPP_H
#define COMPILE_ATTN_CPP_H

#include <cuda.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <initializer_list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace compile_attn {
namespace {

using Tensors = std::initializer_list<AtenTensorHandle>;
using Numbers = std::initializer_list<int64_t>;

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("compile_attn: CUDA's driver gave error " + std::to_string(result));
  }
}

inline void check_length(int64_t length, int64_t most) {
  if (length < -most || length > most) {
    throw std::runtime_error("compile_attn: its kernels take lengths up to " + std::to_string(most));
  }
}

struct Buffer {
  AtenTensorHandle handle;

  int64_t data_ptr() const {
    void* address;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &address));
    return reinterpret_cast<int64_t>(address);
  }

  void zero(int64_t bytes, void* stream) const {
    if (bytes) check(cuMemsetD8Async(data_ptr(), 0, bytes, static_cast<CUstream>(stream)));
  }
};

// From PyTorch's allocator, which reuses it only after the launches on this stream.
struct Scratch : Buffer {
  Scratch(int64_t bytes, Buffer beside) {
    int32_t type, index;
    int64_t stride = 1;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(beside.handle, &type));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(beside.handle, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), type, index, &handle));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { aoti_torch_delete_tensor_object(handle); }
};

class Kernel {
 public:
  Kernel(const void* cubin, const char* name, int threads, int shared_bytes)
      : cubin_(cubin), name_(name), threads_(threads), shared_bytes_(shared_bytes) {}

  // A parameter of fewer than 8 bytes is the start of its cell.
  void launch(int64_t programs, void* stream, Numbers cells) {
    if (programs == 0) return;
    std::vector<void*> parameters;
    for (const int64_t& cell : cells) parameters.push_back(const_cast<int64_t*>(&cell));
    check(cuLaunchKernel(loaded(), programs, 1, 1, threads_, 1, 1, shared_bytes_,
                         static_cast<CUstream>(stream), parameters.data(), nullptr));
  }

 private:
  CUfunction loaded() {
    CUcontext context;
    check(cuCtxGetCurrent(&context));
    std::lock_guard<std::mutex> guard(lock_);
    if (!functions_.count(context)) {
      CUmodule module;
      CUfunction function;
      check(cuModuleLoadData(&module, cubin_));
      check(cuModuleGetFunction(&function, module, name_));
      check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               shared_bytes_));
      functions_[context] = function;
    }
    return functions_[context];
  }

  const void* cubin_;
  const char* name_;
  int threads_, shared_bytes_;
  std::mutex lock_;
  std::map<CUcontext, CUfunction> functions_;
};

}  // namespace
}  // namespace compile_attn
#endif
