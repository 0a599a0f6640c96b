"""A trained policy: acting, evaluation, video and ONNX."""
