// A stand-in for the Core of OpenVINO's tests, on the real runtime. Like that one it sets no property, so a test gets
// the processor's defaults. It writes the properties with which a model was compiled to TEST.properties.
#pragma once

#include <fstream>

#include "gtest/gtest.h"
#include "openvino/runtime/core.hpp"

namespace ov::test::utils {

struct RecordingCore : Core {
    CompiledModel compile_model(const std::shared_ptr<Model>& model, const std::string& device, const AnyMap& set) {
        auto compiled = Core::compile_model(model, device, set);
        std::ofstream file(running_test + ".properties");
        for (const auto name : {"INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_PRECISION"})
            file << compiled.get_property(name).as<std::string>() << " ";
        return compiled;
    }
};

inline RecordingCore create_core() {
    return RecordingCore();
}

}  // namespace ov::test::utils
