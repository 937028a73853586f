"""The Responses client. Its public names are exported by `jac_proto.responses`."""
