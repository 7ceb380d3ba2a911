#include "runtime/job/host_copy.h"

#include <algorithm>

#include "runtime/job/job.h"

namespace poseidon {
namespace {

/// Calls `use(offset, piece)`. Only a few pieces take pinned memory at a time.
void lend_pieces(Job& job, Device& device, Bytes bytes, Access access,
                 const std::function<void(std::size_t, Bytes)>& use) {
  const auto in_task = [&](std::uint64_t number, Bytes piece) -> Task {
    use(piece_offset_bytes(number), piece);
    co_return;
  };
  const std::string what = "a copy of what compression has not sent";
  job.catch_up(device, what);
  job.wait_for_gpu(in_pieces(job.workers().transport().executor(), device, {bytes}, access, in_task), what);
}

}  // namespace

HostCopy::HostCopy(Job& job, Device& device, Bytes on_device) : job_(job), device_(device), on_device_(on_device) {
  if (!device.is_gpu()) return;
  const Bytes copy = copy_.resize(on_device.size());
  lend_pieces(job, device, on_device, Access::read,
              [&](std::size_t offset, Bytes piece) { std::ranges::copy(piece, copy.subspan(offset).begin()); });
}

void HostCopy::write_back() {
  if (device_.is_gpu()) upload(job_, device_, copy_.bytes(), on_device_);
}

void upload(Job& job, Device& device, ConstBytes on_host, Bytes on_device) {
  if (!device.is_gpu()) return device.copy(on_host, on_device);
  lend_pieces(job, device, on_device, Access::write, [&](std::size_t offset, Bytes piece) {
    std::ranges::copy(on_host.subspan(offset, piece.size()), piece.begin());
  });
}

}  // namespace poseidon
