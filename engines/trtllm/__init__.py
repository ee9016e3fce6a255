"""TensorRT-LLM's settings, rules and metrics. Dynamo's adapter starts its workers."""
