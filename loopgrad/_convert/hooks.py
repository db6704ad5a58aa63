"""Replaces functions of TensorFlow or Keras for as long as some thread needs that."""

import collections
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from loopgrad._base.tf_private import tf_settings

_lock, _originals, _users = threading.Lock(), dict[Any, Any](), collections.Counter[Any]()


def _hook(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    hook = tf_settings.without_autograph(functools.partial(replacement, original))
    vars(hook)["loopgrad_original"] = original
    return hook


def unhooked(function: Any) -> Any:
    """Give the function that a hook stands for, or any other as it is."""
    return getattr(function, "loopgrad_original", function)


def hold(places: Mapping[Any, Callable[..., Any]], count: int) -> None:
    """Count the users of some replacements. The first puts each in its place, and the last takes it out."""
    with _lock:
        for place in places:
            if not _users[place]:
                _originals[place] = getattr(*place)
                setattr(place[0], place[1], _hook(places[place], _originals[place]))
            _users[place] += count
            if not _users[place]:
                setattr(place[0], place[1], _originals[place])
