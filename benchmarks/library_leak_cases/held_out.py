"""Held-out cases, which were selected and labelled without running the diagnosis or reading its source.

A case whose result leads to a change in the diagnosis must move to a development module. Native leaks have no
retainer, and so no marked line.
"""

import asyncio
import collections.abc
import io
import json
import logging
import os

from . import case

LEAKED_REFERENCES = r"only C code|\(C code\)|^cause:native"
"""Python objects with a reference count that an extension never decrements. No variable retains them."""


@case(LEAKED_REFERENCES, "ultrajson/ultrajson#392", "ujson==2.0.1", 200, "30MiB")
def json_serialization():
    import ujson

    def handle(number):
        ujson.dumps({f"field_{index}": f"secret {number} {index}" for index in range(20)})

    return handle


@case(LEAKED_REFERENCES, "redis/hiredis-py#250", "hiredis==3.4.1", 2000, "30MiB")
def pubsub_message_parsing():
    import hiredis

    reader = hiredis.Reader()

    def handle(number):
        reader.feed(b">3\r\n$7\r\nmessage\r\n$6\r\norders\r\n$16\r\nsecret%010d\r\n" % number)
        reader.gets()

    return handle


@case(r"TypeAdapter\b", "openai/openai-python#2146", "openai==1.64.0", 10, "30MiB")
def response_model_for_each_completion():
    import httpx
    import openai
    import pydantic

    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": '{"answer": "secret"}'}}
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json={"id": "1", "choices": [choice]}))
    client = openai.AsyncOpenAI(api_key="key", http_client=httpx.AsyncClient(transport=transport))

    async def handle(number):
        response_model = pydantic.create_model("Answer", answer=(str, ...))
        await client.beta.chat.completions.parse(model="model", messages=[], response_format=response_model)  # leak

    return handle


@case(
    r"effective_properties|get_left_position_for_paragraph|get_numbering_level|memoized.*\.cache$",
    "CenterForOpenScience/pydocx#260",
    "pydocx==0.9.10 python-docx",
)
def docx_to_html_conversion():
    collections.Hashable = collections.abc.Hashable  # pydocx uses this alias, which Python 3.10 removed.
    import docx
    from pydocx import PyDocX

    document = docx.Document()
    for index in range(50):
        document.add_paragraph(f"secret paragraph {index}")
    document.save(upload := io.BytesIO())

    def handle(number):
        PyDocX.to_html(io.BytesIO(upload.getvalue()))  # leak

    return handle


@case(
    LEAKED_REFERENCES,
    "aio-libs/multidict#1117",
    "--no-binary=multidict multidict==6.3.1 aiohttp==3.11.15",
    500,
    "30MiB",
)
def outgoing_request_headers():
    import aiohttp
    from multidict import CIMultiDict
    from yarl import URL

    async def handle(number):
        headers = CIMultiDict({"Authorization": f"Bearer secret{number}"})
        aiohttp.ClientRequest("GET", URL("http://localhost/"), headers=headers, loop=asyncio.get_running_loop())

    return handle


@case(r"\.(storage|expirations)$", "alisaifee/flask-limiter#4", "flask-limiter==0.3.1", 1000, "30MiB")
def rate_limit_for_each_client():
    import flask
    from flask_limiter import Limiter
    from flask_limiter.util import parse

    extension, limit = Limiter(flask.Flask("shop")), parse("10/second")

    def handle(number):
        extension.limiter.hit(limit, f"secret{number}", "orders")  # leak

    return handle


@case(
    r"(before|after)_execute\b|_clslevel|parent_listeners|_empty_listener",
    "inconshreveable/sqltap#41",
    "sqltap==0.3.11",
)
def query_profiler_for_each_request():
    import sqlalchemy
    import sqltap

    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)

    def handle(number):
        profiler = sqltap.start()  # leak
        with engine.connect() as connection:
            connection.execute(sqlalchemy.text("SELECT 1"))  # leak
        profiler.collect()

    return handle


@case(r"_tls_scope|_to_restore", "opentracing/opentracing-python#125", "opentracing==2.4.0 basictracer", 300, "30MiB")
def unclosed_tracing_scopes():
    import opentracing
    from basictracer import BasicTracer

    opentracing.set_global_tracer(tracer := BasicTracer())

    def handle(number):
        with tracer.start_span("order") as span:
            tracer.scope_manager.activate(span, True)  # leak

    return handle


@case(
    r"\.spans\b",
    "traceloop/openllmetry#2790",
    "opentelemetry-instrumentation-langchain==0.35.0 opentelemetry-sdk langchain-core<0.4 wrapt<2",
    20,
    "30MiB",
)
def instrumented_chain():
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    from langchain_core.runnables import RunnableLambda
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    instrumentor = LangchainInstrumentor(disable_trace_context_propagation=True)
    instrumentor.instrument(tracer_provider=TracerProvider(), skip_dep_check=True)
    chain = RunnableLambda(json.loads) | RunnableLambda(lambda order: order["question"])

    async def handle(number):
        await chain.ainvoke(json.dumps({"question": f"secret {number} " * 20}))  # leak

    return handle


@case(
    r"iter_errors\b|unwraps_iter",
    "python-openapi/openapi-spec-validator#523",
    "openapi-spec-validator==0.9.0",
    5,
    "30MiB",
)
def openapi_document_validation():
    from openapi_spec_validator import validate

    def handle(number):
        info = {"title": "Shop", "version": "1", "description": f"secret {number:9}" * 4096}
        validate({"openapi": "3.0.0", "info": info, "paths": {}})  # leak

    return handle


@case(
    r"threading\._active$|(Consumer|Thread)\.\w+\.<locals>\.self\b|atexit|only C code|\(C code\)",
    "langfuse/langfuse#2974",
    "langfuse==2.43.3 langchain<0.4",
    1,
    "40MiB",
)
def callback_handler_for_each_call():
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    from langchain_core.language_models import FakeListChatModel
    from langfuse.callback import CallbackHandler

    logging.getLogger("langfuse").disabled = True  # It logs two warnings for each call.
    model = FakeListChatModel(responses=["Hello"])

    def handle(number):
        callback = CallbackHandler("key", "secret", host="http://localhost", enabled=False)  # leak
        model.invoke("secret question", config={"callbacks": [callback]})

    return handle
