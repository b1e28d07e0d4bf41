// Lets a CPU build of torch hold fake CUDA tensors, and run backward passes over them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {
const c10::Device kDevice(c10::DeviceType::CUDA, 0);

c10::Stream onlyStream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }

struct OneDevice final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return onlyStream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return onlyStream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return onlyStream(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneDevice);

namespace at {
// The autograd engine refuses a device that is not this build's accelerator.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
