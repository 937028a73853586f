"""HTTP/1.1 pieces that JAC and the Responses API share."""
