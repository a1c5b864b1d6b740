"""The objects of real libraries, as arguments, results and state."""

import email.message
import io
import json
import urllib.error
from dataclasses import dataclass
from http.client import HTTPMessage
from typing import Annotated, Any

import anthropic
import attrs
import httpx
import httpx2
import numpy as np
import openai
import pytest
import requests
import sqlmodel
from langchain_core import messages as lc
from openai.types import chat, responses
from pydantic import BaseModel, PlainSerializer, PlainValidator, create_model
from pydantic_ai import messages as pai

from perdure import Actor, InvalidArguments, storable
from perdure_actors.arguments.list_cache import ListCache
from perdure_actors.arguments.signature import Signature
from perdure_actors.state.patches import apply_patch
from perdure_actors.state.tracker import Tracker, load_state
from perdure_streams.codec.codec import codec_for, flatten_or_describe
from perdure_streams.codec.compare import difference
from perdure_streams.codec.exceptions import dump_exception, load_exception
from perdure_streams.codec.packing import canonical, pack, unpack
from perdure_streams.errors import Unstorable

URL = "http://127.0.0.1:9"
SECRET = "hunter" + "2"


def dump_array(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array.copy(order="C"), allow_pickle=False)
    return file.getvalue()


storable(np.ndarray, dump=dump_array, load=lambda data: np.load(io.BytesIO(data)))
storable(np.float64, dump=float, load=np.float64)  # as a score or a mean is


class Answer(BaseModel):
    n: int


@attrs.define
class Order:
    items: list[Answer]
    _total: int = attrs.field(default=0, converter=lambda n: n + 1)


@attrs.frozen(slots=False)
class Label:
    text: str


@dataclass
class Embedded:
    vector: np.ndarray


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __repr__(self):
        return f"Money({self.cents})"


Price = Annotated[
    Money,
    PlainValidator(lambda v: v if isinstance(v, Money) else Money(v)),
    PlainSerializer(lambda money: money.cents),
]


class Bill(BaseModel):
    price: Price


class Team(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    heroes: list["Hero"] = sqlmodel.Relationship(back_populates="team")


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str
    team_id: int | None = sqlmodel.Field(default=None, foreign_key="team.id")
    team: Team | None = sqlmodel.Relationship(back_populates="heroes")


def client(sdk, reply, status=200):
    headers = {"x-request-id": "r1", "retry-after": "3", "set-cookie": SECRET}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(status, json=reply, headers=headers))
    http = httpx2.Client(transport=transport)
    return sdk(api_key=SECRET, base_url=URL, http_client=http, max_retries=0)


def completion(how="create", **options):
    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}  # with no id
    message = {"role": "assistant", "content": '{"n": 3}', "reasoning": "r", "tool_calls": [call]}
    choices = [{"index": 0, "finish_reason": "eos", "message": message}]
    reply = {"object": "chat.completion", "service_tier": "on_demand", "choices": choices}
    completions = client(openai.OpenAI, reply).chat.completions
    return getattr(completions, how)(model="m", messages=[], **options)


def response(how="create", **options):
    text = {"type": "output_text", "text": '{"n": 3}', "annotations": []}
    output = [{"type": "message", "role": "assistant", "content": [text]}, {"type": "novel"}]
    api = client(openai.OpenAI, {"status": "odd", "output": output}).responses
    return getattr(api, how)(model="m", input="", **options)


def claude(how="create", **options):
    content = [{"type": "text", "text": '{"n": 3}'}, {"type": "tool_use", "input": {"a": [1]}}]
    reply = {"type": "message", "role": "assistant", "content": content, "stop_reason": "novel"}
    messages = client(anthropic.Anthropic, reply).messages
    return getattr(messages, how)(model="m", messages=[], max_tokens=1, **options)


def pydantic_ai_history():
    image = pai.BinaryContent(b"\x89PNG", media_type="image/png")
    returned = pai.ToolReturnPart("f", {"rows": [Answer(n=1)], "image": image}, "c1")
    return [
        pai.ModelRequest([pai.UserPromptPart(["What?", image, pai.ImageUrl(f"{URL}/a.png")])]),
        pai.ModelResponse([pai.ToolCallPart("f", {"a": 1}, "c1"), pai.TextPart("So")]),
        pai.ModelRequest([returned]),
    ]


def langchain_history():
    return [
        lc.HumanMessage([{"type": "image", "base64": "AA==", "mime_type": "image/png"}]),
        lc.AIMessage("", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "c1"}]),
        lc.ToolMessage("1", tool_call_id="c1", artifact=Answer(n=1)),
        lc.AIMessageChunk("a", additional_kwargs={"parsed": Answer(n=2)}),
    ]


CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
CASES = {
    "completion": lambda: (chat.ChatCompletion, completion()),
    "parsed": lambda: (chat.ChatCompletion, completion("parse", response_format=Answer)),
    "parsed generic": lambda: (
        chat.ParsedChatCompletion[Answer],
        completion("parse", response_format=Answer),
    ),
    "response": lambda: (responses.Response, response()),
    "parsed response": lambda: (
        responses.ParsedResponse[Answer],
        response("parse", text_format=Answer),
    ),
    "openai params": lambda: (
        list[chat.ChatCompletionMessageParam],
        [{"role": "assistant", "tool_calls": CALLS, "reasoning_content": "r"}],
    ),
    "openai params and replies": lambda: (
        list[chat.ChatCompletionMessageParam | chat.ChatCompletionMessage],
        [{"role": "user", "content": "a"}, completion().choices[0].message],
    ),
    "replies as openai params": lambda: (
        list[chat.ChatCompletionMessageParam],
        [
            {"role": "assistant", "tool_calls": completion().choices[0].message.tool_calls},
            completion().choices[0].message,
        ],
    ),
    "replies as input": lambda: (list[responses.ResponseInputItemParam], response().output),
    "structured array": lambda: (np.ndarray, np.zeros(2, [("a", "i4"), ("b", "f4")])),
    "claude": lambda: (anthropic.types.Message, claude()),
    "parsed claude": lambda: (anthropic.types.Message, claude("parse", output_format=Answer)),
    "claude params": lambda: (
        list[anthropic.types.MessageParam],
        [
            {"role": "user", "content": [{"type": "text", "text": "a", "novel": 1}]},
            {"role": "assistant", "content": claude().content},
        ],
    ),
    "pydantic-ai": lambda: (list[pai.ModelMessage], pydantic_ai_history()),
    "langchain": lambda: (list[lc.BaseMessage], langchain_history()),
    "langchain union": lambda: (list[lc.AnyMessage], langchain_history()),
    "attrs": lambda: (dict[str, Order | Label], {"a": Order([Answer(n=1)]), "b": Label("b")}),
    "row": lambda: (Hero, Hero(name="a")),
    "array": lambda: (np.ndarray, np.arange(6.0).reshape(2, 3)),
    "array in a dataclass": lambda: (Embedded, Embedded(np.arange(3))),
    "own serializer": lambda: (list[Bill], [Bill(price=Money(5))]),
}


def stored(plain):
    return unpack(pack(plain))


def signature_for(annotation):
    def function(value): ...

    function.__annotations__ = {"value": annotation, "return": annotation}
    return Signature(function, "function")


def assert_alike(back, value):
    assert type(back) is type(value)
    if isinstance(value, Hero):
        assert back.model_dump() == value.model_dump()
    else:
        assert difference(value, back) is None


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_comes_back_as_an_argument_a_result_and_state(case, typed):
    annotation, value = CASES[case]()
    signature = signature_for(annotation if typed else Any)
    plain = signature.dump([value], {})
    [back], _ = signature.load(stored(plain))
    assert_alike(back, value)
    plain = signature.dump([back], {})
    assert canonical(signature.dump(*signature.load(stored(plain)))) == canonical(plain)
    assert_alike(signature.result.load(stored(signature.result.dump(value, "it")), "it"), value)

    cls = create_model("Holder", __base__=Actor, held=(annotation if typed else Any, None))
    tracker, state = Tracker(cls, {}), {}
    tracker.instance.held = value
    apply_patch(state, stored(tracker.diff()))
    assert_alike(load_state(cls, state).held, value)
    assert tracker.diff() is None and Tracker(cls, state).diff() is None


def through(annotation, value):
    codec = codec_for(annotation)
    return codec.load(stored(codec.dump(value, "it")), "it")


def test_a_reply_keeps_what_was_set_and_its_request_id():
    reply = completion("parse", response_format=Answer)
    back = through(chat.ChatCompletion, reply)
    assert back.choices[0].message.parsed == Answer(n=3)
    assert back.to_dict(warnings=False) == reply.to_dict(warnings=False)
    assert through(chat.ChatCompletion, completion())._request_id == "r1"


def test_langchains_text_is_a_str_where_that_is_annotated():
    text = lc.AIMessage("a").text
    assert type(through(Any, text)) is type(text) is not str
    assert [(type(each), each) for each in through(list[str], [text, "b"])] == [
        (str, "a"),
        (str, "b"),
    ]


def test_an_array_can_be_a_signal():
    plain = stored(flatten_or_describe({"vector": np.arange(3)}, "it"))
    assert codec_for(dict[str, np.ndarray]).load(plain, "it")["vector"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("annotation", "make"),
    [(pai.ModelMessage, pydantic_ai_history), (lc.BaseMessage, langchain_history)],
)
def test_a_growing_history_is_patched_and_identified_item_by_item(annotation, make):
    cls = create_model("Chat", __base__=Actor, history=(list[annotation], []))
    tracker, signature, cache = Tracker(cls, {}), signature_for(list[annotation]), ListCache()
    tracker.diff()
    for _ in range(12):
        tracker.instance.history += make()
        patch = tracker.diff()
        assert list(patch) == ["extend"] and len(patch["extend"]["history"]) == len(make())
        history = tracker.instance.history
        remembered = cache.identify(signature.dump([history], {}, cache))
    assert next(iter(cache.values())).blocks
    assert canonical(remembered) == canonical(ListCache().identify(signature.dump([history], {})))
    edited = history[2].artifact if annotation is lc.BaseMessage else history[2].parts[0]
    name = "n" if annotation is lc.BaseMessage else "tool_name"
    setattr(edited, name, "new")
    assert "'new'" in repr(tracker.diff()["update"]["history"][2])


def test_a_row_keeps_its_loaded_relations_and_can_join_a_session():
    engine = sqlmodel.create_engine("sqlite://")
    sqlmodel.SQLModel.metadata.create_all(engine, [Team.__table__, Hero.__table__])
    with sqlmodel.Session(engine) as session:
        team = through(Team, Team(heroes=[Hero(name="a")]))
        assert team.heroes[0].team is team
        session.add(team)
        session.commit()
        with pytest.raises(Unstorable, match=r"session\.refresh"):
            through(Team, team)
        hero = through(Hero, session.exec(sqlmodel.select(Hero)).one())
        hero.name = "b"
        session.merge(hero)
        assert session.exec(sqlmodel.select(Hero.id, Hero.name)).all() == [(1, "b")]
    engine.dispose()


def failure(call):
    with pytest.raises(Exception) as caught:
        call()
    plain = dump_exception(caught.value)
    back = load_exception(stored(plain))
    assert type(back) is type(caught.value) and SECRET not in repr(plain["attributes"])
    return back


def test_an_sdks_error_keeps_its_response():
    reply = {"error": {"message": "slow down"}}
    api = client(openai.OpenAI, reply, 429).chat.completions
    messages = client(anthropic.Anthropic, reply, 429).messages
    for error in (
        failure(lambda: api.create(model="m", messages=[])),
        failure(lambda: messages.create(model="m", messages=[], max_tokens=1)),
    ):
        assert (error.response.status_code, error.response.json()) == (429, reply)
        assert error.response.headers["Retry-After"] == "3" and error.request.method == "POST"


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_response_is_capped_and_has_no_credentials(library):
    url = f"http://me:{SECRET}@127.0.0.1:9/a?key={SECRET}"
    request = library.Request("POST", url, headers={"authorization": SECRET}, content=SECRET)
    headers = {"set-cookie": SECRET, "x-ratelimit-remaining-tokens": "0"}
    sent = library.Response(503, headers=headers, content=bytes(10**6), request=request)
    back = failure(sent.raise_for_status).response
    assert (back.status_code, len(back.content), back.url) == (503, 65536, f"{URL}/a")
    assert back.headers["x-ratelimit-remaining-tokens"] == "0"


def test_the_errors_of_requests_and_urllib():
    sent = requests.Response()
    sent.status_code, sent._content = 404, json.dumps({"a": 1}).encode()
    sent.request = requests.Request("GET", URL, params={"key": SECRET}).prepare()
    sent.headers["ETag"] = "e"
    back = failure(sent.raise_for_status).response
    assert (back.status_code, back.json(), back.headers["etag"]) == (404, {"a": 1}, "e")

    def fail():
        headers = email.message_from_string(f"ETag: e\nSet-Cookie: {SECRET}\n", HTTPMessage)
        raise urllib.error.HTTPError(URL, 404, "Not Found", headers, None)

    error = failure(fail)
    assert (error.code, error.headers["etag"]) == (404, "e")


@pytest.mark.parametrize("from_json", [True, False])
def test_a_dict_for_a_row_or_an_attrs_class_is_validated_and_loses_no_key(from_json):
    def given(annotation, value):
        signature = signature_for(list[annotation | None])
        args = signature.from_json([[value]], {}) if from_json else ([[value]], {})
        return signature.load(stored(signature.dump(*args)))[0][0][0]

    assert given(Hero, {"id": "7", "name": "a"}).id == 7
    assert given(Order, {"items": [{"n": "1"}], "total": 2}) == Order([Answer(n=1)], 2)
    for annotation, value, problem in [
        (Hero, {"id": "x", "name": "a"}, "0.id"),
        (Hero, {}, "name: Field required"),
        (Hero, {"name": "a", "age": 3}, "no field for 'age'"),
        (Label, {"text": "a", "$class": "os:system"}, "no field for"),
        (Label, {"text": 3}, "valid string"),
        (Label, {}, "rejected by validation"),
    ]:
        with pytest.raises(InvalidArguments, match=problem):
            given(annotation, value)


def test_a_misfit_among_an_sdks_params_is_explained_by_its_own_types():
    with pytest.raises(InvalidArguments, match=r"\(0\.ChatCompletion\w+Param\.content"):
        signature_for(list[chat.ChatCompletionMessageParam]).dump([[{"role": "user"}]], {})
