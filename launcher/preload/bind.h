// Open MPI and torch.distributed's store listen on every interface, and have no option against it. So psd_run preloads
// this library into mpirun, its daemons and the ranks. It replaces `bind`, and changes only the calls in which those
// two ask for every interface. A port that the user's own code opens stays as it was asked for.
// It also replaces `ioctl`, only to show Open MPI one address of an interface that has several.
#pragma once

namespace poseidon::launcher {

/// Interfaces and IPv4 subnets, between commas. If it is empty, only this machine can call. If it is not set, all can.
constexpr const char* networks_variable = "_POSEIDON_NETWORKS";

/// The file from which this library was loaded.
__attribute__((visibility("default"))) const char* bind_library_path();

}  // namespace poseidon::launcher
