// A stand-in for the TestCase of OpenVINO's tests, on the real runtime. It has that one's calls and way of comparing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "openvino/runtime/core.hpp"

namespace ov::test {

inline Core& core() {
    static Core* shared = new Core;
    return *shared;
}

class TestCase {
public:
    TestCase(const std::shared_ptr<Model>& model, const std::string& device) {
        const AnyMap exact{{"INFERENCE_PRECISION_HINT", "f32"}, {"DYNAMIC_QUANTIZATION_GROUP_SIZE", "0"}};
        request = core().compile_model(model, device, exact).create_infer_request();
    }

    template <typename T>
    void add_input(const Shape& shape, const std::vector<T>& values) {
        request.set_input_tensor(inputs++, tensor(shape, values));
    }

    template <typename T>
    void add_expected_output(const Shape& shape, const std::vector<T>& values) {
        expected.push_back(tensor(shape, values));
    }

    void run() {
        compare(nullptr);
    }

    void run_with_tolerance_as_fp(const float tolerance) {
        compare(&tolerance);
    }

private:
    template <typename T>
    static Tensor tensor(const Shape& shape, const std::vector<T>& values) {
        Tensor made(element::from<T>(), shape);
        if (made.get_size() != values.size())
            throw std::runtime_error("the values do not fill their shape");
        std::copy(values.begin(), values.end(), static_cast<T*>(made.data()));
        return made;
    }

    void compare(const float* tolerance) {
        request.infer();
        for (size_t n = 0; n < expected.size(); ++n) {
            Tensor got = request.get_output_tensor(n);
            if (got.get_shape() != expected[n].get_shape() || got.get_element_type() != expected[n].get_element_type())
                throw std::runtime_error("wrong shape or type");
            if (tolerance && got.get_element_type() == element::f32) {
                for (size_t i = 0; i < got.get_size(); ++i)
                    if (std::fabs(got.data<float>()[i] - expected[n].data<float>()[i]) > *tolerance)
                        throw std::runtime_error("not close");
            } else if (tolerance && got.get_element_type() != element::i32) {
                throw std::runtime_error("unsupported type");
            } else if (std::memcmp(got.data(), expected[n].data(), got.get_byte_size())) {
                throw std::runtime_error("not equal");
            }
        }
        inputs = 0;
        expected.clear();
    }

    InferRequest request;
    size_t inputs = 0;
    std::vector<Tensor> expected;
};

}  // namespace ov::test
