"""Most of the interpreter's time goes into type checks around arithmetic on indices."""

import operator

import numpy as np

ARITHMETIC = "add", "sub", "mul", "and", "floordiv", "mod"
COMPARISONS = "lt", "le", "gt", "ge", "eq"


def compute_indices_directly(patch):
    """Gives int32 operands straight to NumPy. All others take the interpreter's own way."""
    import triton.language as tl
    from triton.runtime import interpreter

    int32, types = np.dtype(np.int32), {}

    def indices(value):
        value = value.value if type(value) is tl.constexpr else value
        if type(value) is int:
            return np.int32(value) if abs(value) < 2**31 else None
        is_index = type(value) is tl.tensor and value.dtype is tl.int32
        return value.handle.data if is_index and value.handle.data.dtype == int32 else None

    def direct(name):
        usual, compute = getattr(tl.tensor, f"__{name}__"), getattr(operator, f"__{name}__")
        kind = tl.int1 if name in COMPARISONS else tl.int32
        divides = name in ("floordiv", "mod")  # Triton rounds towards zero, and NumPy down

        def method(self, other, **_):
            a, b = indices(self), indices(other)
            if a is None or b is None or (divides and (a.min() < 0 or b.min() <= 0)):
                return usual(self, other, _semantic=interpreter.interpreter_semantic)
            data = compute(a, b)
            is_block = self.type.is_block() or (type(other) is tl.tensor and other.type.is_block())
            key = kind.name, data.shape, is_block
            if key not in types:
                types[key] = tl.block_type(kind, list(data.shape)) if is_block else kind
            return tl.tensor(interpreter.TensorHandle(data, kind), types[key])

        return method

    for name in (*ARITHMETIC, *COMPARISONS):
        patch.setattr(tl.tensor, f"__{name}__", direct(name))
