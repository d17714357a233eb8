#include <pybind11/pybind11.h>

namespace advfast {

void bind_ops(pybind11::module_&) {}

}  // namespace advfast
