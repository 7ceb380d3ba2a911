// Poseidon's C++ API. Start with `poseidon::run` and `poseidon::Session`.
#pragma once

#include <poseidon/checkpoint.h>
#include <poseidon/error.h>
#include <poseidon/gpu.h>
#include <poseidon/gradient.h>
#include <poseidon/model.h>
#include <poseidon/output_file.h>
#include <poseidon/session.h>
#include <poseidon/settings.h>
#include <poseidon/store.h>
#include <poseidon/tensor.h>
