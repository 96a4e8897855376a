// A device's runtime in small: it compiles a program for each operation, and caches it for good.

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

namespace device {

struct Program {
    std::vector<float> constants;
};

// The factor is compiled in, so each new one makes a new program.
static std::map<std::pair<size_t, float>, Program> programs;

static Program &compile_scale(size_t count, float factor) {
    Program &program = programs[{count, factor}];
    program.constants.resize(count, factor);
    return program;
}

} // namespace device

extern "C" void scale(float *values, size_t count, float factor) {
    const device::Program &program = device::compile_scale(count, factor);
    for (size_t i = 0; i < count; i++)
        values[i] *= program.constants[i];
}

extern "C" void clear_program_cache() { device::programs.clear(); }
