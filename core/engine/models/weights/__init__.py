"""From a checkpoint's tensors to the packed matrices of one worker."""
