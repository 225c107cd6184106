"""A capture runs the model's code on fake tensors and symbols. These parts keep it from noticing, or keeping one."""
