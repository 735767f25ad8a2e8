// The whole public C++ API.
#pragma once

#include "twinfuse/context.hpp"
#include "twinfuse/doctor.hpp"
#include "twinfuse/error.hpp"
#include "twinfuse/fold.hpp"
#include "twinfuse/layer.hpp"
#include "twinfuse/module.hpp"
#include "twinfuse/plan.hpp"
#include "twinfuse/profile.hpp"
#include "twinfuse/replay.hpp"
#include "twinfuse/report.hpp"
#include "twinfuse/spec.hpp"
#include "twinfuse/tensor.hpp"
#include "twinfuse/tensor_file.hpp"
#include "twinfuse/verify.hpp"
