// A device's bytes in host memory, for rare work such as a checkpoint. The host's own bytes are not copied.
#pragma once

#include "core/device/device.h"

namespace poseidon {

class Job;

/// For the caller's thread. It waits for the device's work so far.
class HostCopy {
 public:
  HostCopy(Job& job, Device& device, Bytes on_device);

  [[nodiscard]] Bytes bytes() const { return device_.is_gpu() ? copy_.bytes() : on_device_; }
  void write_back();

 private:
  Job& job_;
  Device& device_;
  Bytes on_device_;
  Buffer copy_;
};

/// The same way, for bytes that are to be replaced.
void upload(Job& job, Device& device, ConstBytes on_host, Bytes on_device);

}  // namespace poseidon
