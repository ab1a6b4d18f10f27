"""Prefect stores a flow's parameters and shows them in its UI, so none may hold a password."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import Flow
from prefect.runtime import deployment

from ehrpipe.engine.request import Request
from ehrpipe.errors import UsageError
from ehrpipe.locations import HIDDEN, URL_VARIABLE, is_url, shown

Parameters = dict[str, Any]


def hide_in_parameters(*flows: Flow[..., Any]) -> None:
    """For a program that calls a flow with a whole URL. The flow itself still receives that."""
    for flow in flows:
        flow.serialize_parameters = partial(_hidden, flow.serialize_parameters)  # type: ignore[method-assign]


def _hidden(serialize: Callable[[Parameters], Parameters], parameters: Parameters) -> Parameters:
    data = parameters.get("data")
    return serialize(parameters | {"data": shown(data)} if is_url(data) else parameters)


def with_password(request: Request) -> Request:
    """A deployment's URL has *** for each secret, and the worker's environment has the whole."""
    if not isinstance(url := request.data, str):
        return request
    if deployment.id and shown(url) != url:
        raise UsageError(
            f"data: the URL holds a password, which Prefect has now stored. Change it, deploy with "
            f'"{shown(url)}", and give the workers the whole URL in {URL_VARIABLE}.'
        )
    whole = os.environ.get(URL_VARIABLE, "")
    if shown(whole) == url:
        return replace(request, data=whole)
    if HIDDEN in url and shown(url) == url:
        raise UsageError(f"{url}: set {URL_VARIABLE} on the worker to this URL with its password.")
    return request
