// The Python module. Tensors are read through their Python attributes, so libtorch is not linked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
// Python.h must come before any system header.
#include <pthread.h>

#include "kernels.h"
#include "workspace.h"

namespace py = pybind11;

namespace {

// Python objects that every call needs. They live as long as the process.
struct Interned {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"};
  py::dict dtypes;
};
Interned* interned;

Tensor borrow(py::handle source) {
  Tensor tensor{};
  tensor.data = reinterpret_cast<void*>(source.attr(interned->data_ptr)().cast<uintptr_t>());
  tensor.dtype = Dtype(interned->dtypes[source.attr(interned->dtype)].cast<int>());
  const py::tuple shape = source.attr(interned->shape), strides = source.attr(interned->stride)();
  if (shape.size() > std::size(tensor.size)) throw std::logic_error("too many dimensions");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    tensor.size[axis] = shape[axis].cast<Index>();
    tensor.stride[axis] = strides[axis].cast<Index>();
  }
  return tensor;
}

}  // namespace

namespace pybind11::detail {

template <>
struct type_caster<Tensor> {
  PYBIND11_TYPE_CASTER(Tensor, const_name("Tensor"));
  bool load(handle source, bool) { return value = borrow(source), true; }
};

template <>
struct type_caster<OutputGradient> {
  PYBIND11_TYPE_CASTER(OutputGradient, const_name("tuple"));
  bool load(handle source, bool) {
    std::tie(value.grad, value.y, value.terms) =
        source.cast<std::tuple<Tensor, MaybeTensor, MaybeTensor>>();
    return true;
  }
};

template <>
struct type_caster<Activated> {
  PYBIND11_TYPE_CASTER(Activated, const_name("tuple"));
  bool load(handle source, bool) {
    std::tie(value.x, value.affine, value.low, value.high) =
        source.cast<std::tuple<Tensor, MaybeTensor, float, float>>();
    return true;
  }
};

template <>
struct type_caster<Norm> {
  PYBIND11_TYPE_CASTER(Norm, const_name("tuple"));
  bool load(handle source, bool) {
    using T = MaybeTensor;
    std::tie(value.conv_bias, value.weight, value.bias, value.running_mean, value.running_var,
             value.batches, value.eps, value.momentum) =
        source.cast<std::tuple<T, T, T, T, T, T, double, std::optional<double>>>();
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(S2F_MODULE, module) {
  interned = new Interned;
  const py::module_ torch = py::module_::import("torch");
  int code = 0;  // in the order of Dtype
  for (auto name : {"uint8", "bfloat16", "float16", "float32", "float64", "int32", "int64"}) {
    interned->dtypes[torch.attr(name)] = code++;
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });

  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  module.def("texture_diversity", texture_diversity, without_gil);
  module.def("smash", smash, without_gil);
  module.def("srm", srm, without_gil);
  module.def("srm_backward", srm_backward, without_gil);
  module.def("srm_conv", srm_conv, without_gil);
  module.def("srm_conv_grad_taps", srm_conv_grad_taps, without_gil);
  module.def("srm_conv_grad_input", srm_conv_grad_input, without_gil);
  module.def("spectral_energy", spectral_energy, without_gil);
  module.def("spectral_energy_backward", spectral_energy_backward, without_gil);
  module.def("norm_relu", norm_relu, without_gil);
  module.def("norm_relu_backward", norm_relu_backward, without_gil);
  module.def("norm_conv", norm_conv, without_gil);
  module.def("norm_conv_pooled", norm_conv_pooled, without_gil);
  module.def("norm_conv_backward", norm_conv_backward, without_gil);
  module.def("batch_norm", batch_norm);
  module.def("batch_norm_backward", batch_norm_backward);
  module.def("gate", gate);
  module.def("gate_backward", gate_backward);
}
