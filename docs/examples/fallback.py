"""A gateway that routes by the request's model, and falls back when a server fails."""

from jac_proto import ModelError
from jac_proto.responses import OtherEvent


def routed(routes):
    """Makes a model of `routes`, such as `{"fast": [Upstream(...), Upstream(...)]}`."""

    def model(request):
        name = request.model or next(iter(routes))
        if name not in routes:
            raise ModelError("no such model", status=404, code="model_not_found", param="model")
        for upstream in routes[name]:
            answering = False
            try:
                for output in upstream(request):
                    answering = answering or not isinstance(output, OtherEvent)
                    yield output
                return
            except ModelError as error:
                # Another server would reject the same input, or say the same thing twice.
                if error.rejects_input or answering or upstream is routes[name][-1]:
                    raise

    model.names = list(routes)  # For `GET /v1/models`.
    return model
