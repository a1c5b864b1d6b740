"""The body of an adapter's step, in terms that a test can use."""

from collections.abc import Awaitable, Callable
from typing import Any

Body = Callable[[], Awaitable[Any]]


class Mockable:
    """A step's body that says what a mock of it gets, and how the mock's outcome is recorded.

    The test kit shows `arguments` in `calls`, and passes them to a mock by name. In place of `body`
    it awaits `mocked(answer)`, where `await answer()` calls the mock.
    """

    def __init__(
        self,
        body: Body,
        arguments: dict[str, Any],
        mocked: Callable[[Body], Awaitable[Any]] = lambda answer: answer(),
    ) -> None:
        self._body, self.arguments, self.mocked = body, arguments, mocked

    def __call__(self) -> Awaitable[Any]:
        return self._body()
