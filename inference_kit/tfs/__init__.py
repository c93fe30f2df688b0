"""The TF Serving client: gRPC channels, the queue, dynamic batching and graph analysis."""
