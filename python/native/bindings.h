// Each of these files binds one part of the C++ API.
#pragma once

#include <nanobind/nanobind.h>
#include <poseidon/session.h>

namespace poseidon::python {

void bind_buffers(nanobind::module_& module);
void bind_replica(nanobind::module_& module, nanobind::class_<Session>& session);
void bind_store(nanobind::module_& module, nanobind::class_<Session>& session);
void bind_updates(nanobind::module_& module, nanobind::class_<Session>& session);
void bind_checkpoints(nanobind::module_& module);

}  // namespace poseidon::python
