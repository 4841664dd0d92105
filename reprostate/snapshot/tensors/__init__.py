"""The bytes of tensors and arrays, whatever their dtype, strides, layout and device."""
