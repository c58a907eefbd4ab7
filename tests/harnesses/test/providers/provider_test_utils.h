// A stand-in for ONNX Runtime's OpTester, with its calls and way of comparing. It runs nothing: a test's outputs are
// the numbers in TEST.N.got, and it writes what it was given to TEST.given. Like the real one, it passes without a word
// for a provider that has no kernel. Those that have one are listed in TEST.providers.
#pragma once

#include <algorithm>
#include <fstream>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "gtest/gtest.h"

namespace onnxruntime {

constexpr const char *kMSDomain = "com.microsoft", *kOnnxDomain = "";

template <int>
struct NarrowFloat {
    explicit NarrowFloat(float value) : value(value) {}
    float ToFloat() const { return value; }
    operator float() const { return value; }
    float value;
};
using MLFloat16 = NarrowFloat<0>;
using BFloat16 = NarrowFloat<1>;
using Float8E4M3FN = NarrowFloat<2>;

template <typename T>
struct Pair {
    Pair(T low, T high) : low(low), high(high) {}
    friend std::ostream& operator<<(std::ostream& out, Pair pair) { return out << +pair.low << " " << +pair.high; }
    Pair operator+() const { return *this; }
    T low, high;
};
using Int4x2 = Pair<int8_t>;
using UInt4x2 = Pair<uint8_t>;

struct TensorShape {
    explicit TensorShape(std::vector<int64_t> dims) : dims(dims) {}
    bool operator==(const TensorShape& other) const { return dims == other.dims; }
    std::vector<int64_t> dims;
};

struct Tensor {
    TensorShape Shape() const { return TensorShape(dims); }
    template <typename T>
    const T* Data() const { return static_cast<const std::vector<T>*>(values.get())->data(); }
    std::vector<int64_t> dims;
    std::shared_ptr<void> values;
};

struct OrtValue {
    template <typename T>
    const T& Get() const { return tensor; }
    Tensor tensor;
};

namespace test {

class OpTester {
public:
    using Dims = std::variant<std::vector<int64_t>, std::nullptr_t>;
    using Verifier = std::function<void(const std::vector<OrtValue>&, const std::string&)>;

    OpTester(std::string op, int, std::string) : given(running_test + ".given") { given.precision(17); }
    void AddShapeToTensorData(bool) {}
    template <typename T>
    void AddAttribute(std::string, T) {}
    template <typename T>
    void AddOptionalInputEdge() {}
    template <typename T>
    void AddOptionalOutputEdge() {}

    template <typename T>
    void AddInput(const char* name, const Dims& dims, std::initializer_list<T> values, bool is_initializer = false) {
        AddInput(name, dims, std::vector<T>(values), is_initializer);
    }

    template <typename T>
    void AddInput(const char* name, const Dims&, const std::vector<T>& values, bool is_initializer = false) {
        given << name << '\0' << is_initializer;
        for (const auto& value : values)
            given << " " << +value;
        given << '\0';
    }

    template <typename T>
    void AddOutput(const char* name, const Dims& dims, const std::vector<T>& values) {
        std::ifstream file(running_test + "." + std::to_string(outputs.size()) + ".got");
        std::vector<double> got;
        for (std::string word; file >> word;)
            got.push_back(std::strtod(word.c_str(), nullptr));
        expect(got.size() == values.size());
        fetches.push_back({{std::get<0>(dims), std::make_shared<std::vector<T>>(got.begin(), got.end())}});
        outputs.push_back({name, {values.begin(), values.end()}, got, !std::is_integral_v<T>});
    }

    void SetOutputAbsErr(const char* name, float error) { named(name).absolute = error; }
    void SetOutputRelErr(const char* name, float error) { named(name).relative = error; }
    void SetCustomOutputVerifier(Verifier function) { verifier = function; }

    void Run() {
        std::ifstream providers(running_test + ".providers");
        for (std::string provider; providers >> provider;)
            verify(provider);
    }

private:
    void verify(const std::string& provider) {
        if (verifier)
            return verifier(fetches, provider);
        for (const auto& one : outputs)
            for (size_t i = 0; i < one.got.size(); ++i)
                EXPECT_NEAR(one.got[i], one.expected[i], one.is_float * (one.absolute + one.relative * std::fabs(one.expected[i])));
    }

    struct Output {
        std::string name;
        std::vector<double> expected, got;
        bool is_float;
        float absolute = 1e-5f, relative = 1e-4f;
    };

    Output& named(const std::string& name) {
        const auto found = std::find_if(outputs.begin(), outputs.end(), [&](auto& one) { return one.name == name; });
        expect(found != outputs.end());
        return *found;
    }

    std::ofstream given;
    std::vector<Output> outputs;
    std::vector<OrtValue> fetches;
    Verifier verifier;
};

}  // namespace test
}  // namespace onnxruntime
