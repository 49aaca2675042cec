#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shim.h"

using Store = c10::intrusive_ptr<c10d::Store>;
using Group = c10::intrusive_ptr<c10d::Backend>;
using Work = c10::intrusive_ptr<c10d::Work>;

// This timeout is long because reaching it breaks a group for good. The supervisor reports late ranks.
constexpr std::chrono::hours kCollectiveTimeout{24 * 7};
