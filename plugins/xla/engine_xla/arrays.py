"""The border between core's host tensors and JAX's arrays. Both directions copy."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_jax(tensor: Tensor) -> jax.Array:
    # By way of bytes, since torch cannot give NumPy a bfloat16.
    raw = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    array: jax.Array = jax.device_put(
        raw.view(jnp.dtype(dtype_name(tensor.dtype))).reshape(tensor.shape)
    )
    return array


def to_torch(array: jax.Array) -> Tensor:
    raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)
