"""The body of an adapter's step, in terms that a transcript, a fork and a test can use."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from perdure_actors.lowlevel import RESULT_FORM

Body = Callable[[], Awaitable[Any]]


class Described:
    """A step's body that says what it was asked, and what record a fork's `result` makes.

    `form` is a name in `results.py`, where the record becomes the `result` of a transcript.
    """

    def __init__(
        self,
        body: Body,
        form: str,
        asked: Callable[[], Mapping[str, Any]],
        given: Callable[[Any], Awaitable[Any]],
    ) -> None:
        self.body, self._form, self.asked, self._given = body, form, asked, given

    async def __call__(self) -> Any:
        return self._labelled(await self.body())

    async def stand_in(self, result: Any) -> Any:
        return self._labelled(await self._given(result))

    def _labelled(self, record: dict[str, Any]) -> dict[str, Any]:
        return record | {RESULT_FORM: self._form}


class Mockable(Described):
    """One that also says what a mock of it gets, and how the mock's outcome is recorded.

    The test kit shows `arguments` in `calls`, and passes them to a mock by name. In place of `body`
    it awaits `mocked(answer)`, where `await answer()` calls the mock. Unless `asked` and `given`
    say otherwise, the transcript has those arguments, and a fork's result is like a mock's.
    """

    def __init__(
        self,
        body: Body,
        form: str,
        arguments: dict[str, Any],
        mocked: Callable[[Body], Awaitable[Any]],
        asked: Callable[[], Mapping[str, Any]] | None = None,
        given: Callable[[Any], Awaitable[Any]] | None = None,
    ) -> None:
        asked, given = asked or (lambda: arguments), given or (lambda it: mocked(answering(it)))
        super().__init__(body, form, asked, given)
        self.arguments, self._mocked = arguments, mocked

    async def mocked(self, answer: Body) -> Any:
        return self._labelled(await self._mocked(answer))


def answering(value: Any) -> Body:
    async def answer() -> Any:
        return value

    return answer
