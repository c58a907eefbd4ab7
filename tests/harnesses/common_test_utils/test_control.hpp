#pragma once

#include "gtest/gtest.h"

#define OPENVINO_TEST(backend, name) TEST(backend, name)
