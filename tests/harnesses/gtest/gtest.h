// A stand-in for GoogleTest. The program prints each test's name, and "passes" or why it fails.
#pragma once

#include <cmath>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

inline std::map<std::string, void (*)()> all_tests;
inline std::string running_test;

inline std::ostringstream expect(bool holds) {
    if (!holds)
        throw std::runtime_error("not close");
    return {};
}

#define TEST(suite, name)                                                  \
    void suite##_##name();                                                 \
    static auto suite##_##name##_known = all_tests[#name] = suite##_##name; \
    void suite##_##name()
#define ASSERT_EQ(a, b) expect((a) == (b))
#define EXPECT_NEAR(a, b, tolerance) expect(std::fabs((a) - (b)) <= (tolerance))

int main() {
    for (const auto& [name, test] : all_tests) {
        std::cout << (running_test = name) << ": ";
        try {
            test();
            std::cout << "passes" << std::endl;
        } catch (const std::exception& error) {
            std::cout << error.what() << std::endl;
        }
    }
}
