#pragma once

#include "openvino/runtime/core.hpp"

inline std::string backend_name_to_device(const std::string&) {
    return "CPU";
}

namespace ov::frontend::onnx::tests {

inline std::string onnx_backend_manifest(const std::string& name) {
    return name;
}

inline std::shared_ptr<Model> convert_model(const std::string& path) {
    static Core* reader = new Core;
    return reader->read_model(path);
}

}  // namespace ov::frontend::onnx::tests
