"""Programs that use HTTP clients and know nothing of perdure. Each is given a base URL."""

import asyncio
import ssl

import anthropic
import httpx2
import openai
from pydantic import BaseModel

KEY = "sk-live-5b1f09c2d7e84a36"
# Loading the system's certificates for each client would take most of the tests' time.
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
GPT, CLAUDE = {"model": "gpt-4o"}, {"model": "claude-sonnet-4-5", "max_tokens": 99}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


class Weather(BaseModel):
    degrees: int


def said(text):
    return [{"role": "user", "content": text}]


def gpt(url, **options):
    http = httpx2.AsyncClient(verify=TLS)
    return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http, **options)


def claude(url, **options):
    http = httpx2.AsyncClient(verify=TLS)
    return anthropic.AsyncAnthropic(base_url=url, api_key=KEY, http_client=http, **options)


async def openai_plain_and_parsed(url):
    async with gpt(url) as client:
        chat = client.chat.completions
        plain, parsed, response = await asyncio.gather(
            chat.create(messages=said("hi"), **GPT),
            chat.parse(messages=said("hi"), response_format=Weather, **GPT),
            client.responses.create(input="hi", **GPT),
        )
    return [plain.to_dict(), parsed.choices[0].message.parsed.degrees, response.output_text]


async def openai_streamed(url):
    async with gpt(url) as client:
        async with client.chat.completions.stream(messages=said("hi"), **GPT) as stream:
            kinds = [event.type async for event in stream]
            final = await stream.get_final_completion()
        events = await client.responses.create(input="hi", stream=True, **GPT)
        return [kinds, final.choices[0].message.content, [event.type async for event in events]]


async def openai_tools(url):
    messages = said("hi")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    async with gpt(url) as client:
        while True:
            reply = await client.chat.completions.create(messages=messages, tools=tools, **GPT)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "14"})


async def openai_errors_and_retries(url):
    async with gpt(url) as client:
        create = client.chat.completions.with_raw_response.create
        found = [(await create(messages=said("busy"), **GPT)).retries_taken]
        try:
            await create(messages=said("denied"), **GPT)
        except openai.AuthenticationError as error:
            found += [error.status_code, error.type, error.response.headers["retry-after-ms"]]
    return found


async def anthropic_plain_parsed_and_tools(url):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    async with claude(url) as client:
        parsed = await client.messages.parse(messages=said("hi"), output_format=Weather, **CLAUDE)
        first = await client.messages.create(messages=said("hi"), tools=tools, **CLAUDE)
        result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "14"}
        messages = [*said("hi"), {"role": "assistant", "content": first.content}, *said([result])]
        last = await client.messages.create(messages=messages, tools=tools, **CLAUDE)
    return [parsed.parsed_output.degrees, last.to_dict()]


async def anthropic_streams_whole_and_not(url):
    found = []
    async with claude(url) as client:
        for prompt in ("hi", "overloaded", "broken"):
            try:
                async with client.messages.stream(messages=said(prompt), **CLAUDE) as stream:
                    async for text in stream.text_stream:
                        found.append(text)
            except Exception as error:
                found.append(type(error).__name__)
    return found


async def anthropic_errors_and_retries(url):
    async with claude(url) as client:
        found = [(await client.messages.create(messages=said("busy"), **CLAUDE)).id]
        try:
            await client.messages.create(messages=said("denied"), **CLAUDE)
        except anthropic.AuthenticationError as error:
            found += [error.status_code, error.body["error"]["type"]]
    return found


def described(response):
    headers = {name: response.headers.get(name) for name in ("content-type", "link")}
    hops = [[hop.status_code, hop.url.path] for hop in response.history]
    line = [response.http_version, response.status_code, response.reason_phrase]
    return [*line, response.request.method, response.url.path, headers, hops, response.text]


def bearer(library, secret=KEY):
    class Bearer(library.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            if (yield request).status_code == 401:
                url = request.url.join("/token")
                reply = yield library.Request("POST", url, data={"client_secret": secret})
                request.headers["authorization"] = f"Bearer {reply.json()['access_token']}"
                yield request

    return Bearer()


async def redirects(client, library):
    followed = await client.post(f"/moved?a=1&api_key={KEY}", json=[1], follow_redirects=True)
    first = await client.post(f"/moved?a=2&key={KEY}", content=b"body")
    return [
        described(followed),
        first.status_code,
        described(await client.send(first.next_request)),
    ]


async def auth_and_cookies(client, library):
    by_token = await client.get("/private", auth=bearer(library))
    by_cookie = await client.post("/login", data={"password": KEY}, follow_redirects=True)
    return [described(by_token), described(by_cookie)]


async def uploads(client, library):
    async def pieces():
        yield b"one"
        yield b"two"

    files = {"file": ("a.bin", bytes(range(256)))}
    form = await client.post("/page", files=files, data={"purpose": "test"})
    return [described(form), described(await client.post("/page", content=pieces()))]


async def encodings(client, library):
    found = [described(await client.get(f"/packed?as={kind}")) for kind in ("gzip", "deflate", "x")]
    head = await client.head("/packed?as=x")
    async with client.stream("GET", "/text") as response:
        found.append("".join([text async for text in response.aiter_text()]))
    return [*found, head.headers["content-length"], response.elapsed.total_seconds() > 0]


async def errors(client, library):
    found = [described(await client.get("/packed?as=gzip&status=404"))]
    try:
        await client.get("/drop")
    except library.RemoteProtocolError as error:
        found += [str(error), error.request.url.path]

    async def check(response):
        await response.aread()
        response.raise_for_status()

    client.event_hooks = {"response": [check]}
    try:
        await client.get("/packed?as=gzip&status=503")
    except library.HTTPStatusError as error:
        found += [str(error), described(error.response)]
    return found


async def echoes(client, library):
    return described(await client.get(f"/echo?key={KEY}", headers={"x-api-key": KEY}))


def with_a_client(program, library):
    async def run(url):
        async with library.AsyncClient(base_url=url, verify=TLS) as client:
            found = await program(client, library)
        return [found, client.is_closed]

    run.__name__ = f"{library.__name__}_{program.__name__}"
    return run
