"""Hides SGLang's CUDA-only kernels, which its CPU engine imports and never calls."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise RuntimeError(f"sgl_kernel.{name} needs a GPU")

    return missing
