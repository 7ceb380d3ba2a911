// The communicator is non-blocking, since NCCL allows an abort only while no thread is inside one of its calls.
#include "core/cuda/communicator.h"

#include <nccl.h>

#include <string>

#include "core/base/log.h"

namespace poseidon::cuda {
namespace {

/// Returns false if the call goes on in the background.
bool check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string detail = ncclGetLastError(nullptr);
  throw DriverError(std::string("NCCL failed in ") + call + ": " + ncclGetErrorString(result) +
                    (detail.empty() ? "" : "; " + detail.substr(0, detail.find_last_not_of(" \n") + 1)));
}

ncclDataType_t nccl_type(DType dtype) { return dtype == DType::float64 ? ncclFloat64 : ncclFloat32; }

class NcclCommunicator final : public Nccl {
 public:
  NcclCommunicator(ConstBytes id, int worker, int workers, cudaStream_t stream)
      : worker_(worker), workers_(workers), stream_(stream) {
    config_.blocking = 0;
    check_nccl(ncclCommInitRankConfig(&comm_, workers, ByteReader(id).read<ncclUniqueId>(), worker, &config_), call_);
  }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  /// A job that ends well comes here only when every worker has all its results, so nothing is lost then.
  ~NcclCommunicator() override {
    const ncclResult_t result = ncclCommAbort(comm_);
    if (result == ncclSuccess || result == ncclInProgress) return;
    log_line(std::string("warning: NCCL failed in ncclCommAbort: ") + ncclGetErrorString(result));
  }

  bool is_ready() override {
    ncclResult_t state = ncclSuccess;
    return check_nccl(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError") && check_nccl(state, call_);
  }

  void allreduce(const Tensor& values) override {
    call_ = "ncclAllReduce";
    const ncclDataType_t type = nccl_type(values.dtype);
    check_nccl(ncclAllReduce(values.data, values.data, values.count(), type, ncclSum, comm_, stream_), call_);
  }

  void reduce_scatter(const Tensor& values) override {
    call_ = "ncclReduceScatter";
    const std::size_t share = values.count() / workers_;
    void* mine = static_cast<std::byte*>(values.data) + worker_ * share * size_of(values.dtype);
    check_nccl(ncclReduceScatter(values.data, mine, share, nccl_type(values.dtype), ncclSum, comm_, stream_), call_);
  }

  void allgather(Bytes values) override {
    call_ = "ncclAllGather";
    const std::size_t share = values.size() / workers_;
    check_nccl(ncclAllGather(values.data() + worker_ * share, values.data(), share, ncclUint8, comm_, stream_), call_);
  }

  void broadcast_each(std::span<const Bytes> parts) override {
    call_ = "ncclBroadcast";
    check_nccl(ncclGroupStart(), call_);
    ncclResult_t result = ncclSuccess;
    for (int root = 0; root < workers_ && (result == ncclSuccess || result == ncclInProgress); ++root) {
      const Bytes part = parts[root];
      if (!part.empty()) result = ncclBroadcast(part.data(), part.data(), part.size(), ncclUint8, root, comm_, stream_);
    }
    const ncclResult_t end = ncclGroupEnd();  // An open group would take in the abort too.
    check_nccl(result, call_);
    check_nccl(end, call_);
  }

 private:
  int worker_;
  int workers_;
  cudaStream_t stream_;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm_ = nullptr;
  /// The last one, which an asynchronous error is put down to.
  const char* call_ = "ncclCommInitRankConfig";
};

}  // namespace

ByteString new_nccl_id() {
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  ByteString payload;
  write(payload, id);
  return payload;
}

std::unique_ptr<Nccl> connect(ConstBytes id, int worker, int workers, Stream stream) {
  return std::make_unique<NcclCommunicator>(id, worker, workers, stream);
}

}  // namespace poseidon::cuda
