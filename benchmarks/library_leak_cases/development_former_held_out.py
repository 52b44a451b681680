"""Development cases that were once held out. The diagnosis has been changed in response to their results."""

import asyncio
import builtins
import dataclasses
import datetime
import io
import tarfile

from . import case


@case(r"global_event_processors$", "getsentry/sentry-python#6267", "sentry-sdk==2.42.1 opentelemetry-sdk", 200, "20MiB")
def span_processor_for_each_injection():
    import sentry_sdk
    from sentry_sdk.integrations.opentelemetry.integration import OpenTelemetryIntegration
    from sentry_sdk.integrations.opentelemetry.propagator import SentryPropagator

    sentry_sdk.init(dsn=None, default_integrations=False)
    OpenTelemetryIntegration.setup_once()
    from opentelemetry import trace

    context, propagator = trace.set_span_in_context(trace.get_tracer("shop").start_span("order")), SentryPropagator()

    def handle(number):
        propagator.inject({}, context)  # leak

    return handle


@case(r"class_registry\._registry$", "marshmallow-code/marshmallow#1079", "marshmallow", 30, "30MiB")
def schema_class_for_each_request():
    from marshmallow import Schema, fields

    def handle(number):
        type(f"Form{number}", (Schema,), {"name": fields.String()})  # leak

    return handle


@case(r"_internal_class_schema$", "lovasoa/marshmallow_dataclass#198", "marshmallow-dataclass==8.5.5 marshmallow<4")
def caller_frames_in_a_schema_cache():
    import marshmallow_dataclass

    @dataclasses.dataclass
    class Order:
        name: str

    def handle(number):
        body = b"x" * 200_000
        marshmallow_dataclass.class_schema(Order)  # leak
        return len(body)

    return handle


@case(r"linecache\.cache$", "python-attrs/cattrs#290", "cattrs==22.1.0", 10, "10MiB")
def converter_for_each_call():
    import attrs
    import cattr

    names = [f"field_{index}" for index in range(20)]
    order_class = attrs.make_class("Order", {name: attrs.field(type=int) for name in names})

    def handle(number):
        cattr.GenConverter().structure(dict.fromkeys(names, number), order_class)  # leak

    return handle


@case(r"linecache\.cache$", "reagento/adaptix#461", "adaptix", 5, "20MiB")
def retort_for_each_call():
    del builtins.sentinel  # adaptix uses this name, which Python 3.15 has added.
    from adaptix import Retort

    names = [f"field_{index}" for index in range(20)]
    order_class = dataclasses.make_dataclass("Order", [(name, int) for name in names])

    def handle(number):
        Retort().load(dict.fromkeys(names, number), order_class)  # leak

    return handle


@case(r"threading\._active$|only C code", "mem0ai/mem0#4535", "posthog==6.7.0", 3, "20MiB")
def analytics_client_for_each_event():
    from posthog import Posthog

    def handle(number):
        Posthog("key", host="http://127.0.0.1:9", disabled=True)  # leak

    return handle


@case(r"\.contexts$|_active_contexts", "getsentry/raven-python#944", "raven==6.10.0", 30, "20MiB")
def error_client_for_each_call():
    from raven import Client

    def handle(number):
        Client()  # leak

    return handle


@case(r"\.registry\.registry$", "sqlalchemy/sqlalchemy#8340", "sqlalchemy[asyncio]", 30, "30MiB")
def session_scoped_to_each_task():
    from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker

    get_session = async_scoped_session(async_sessionmaker(), scopefunc=asyncio.current_task)

    async def run_query():
        get_session()  # leak

    async def handle(number):
        await asyncio.create_task(run_query())

    return handle


@case(r"TarFileSystem\._cache$", "fsspec/filesystem_spec#965", "fsspec==2022.3.0", 2, "30MiB")
def cached_archive_file_systems():
    import fsspec

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for index in range(50):
            tar.addfile(tarfile.TarInfo(f"file{index}"))

    def handle(number):
        upload = io.BytesIO(archive.getvalue())
        upload.name = "upload.tar"
        fsspec.filesystem("tar", fo=upload)  # leak

    return handle


@case(r"Dictionary\._\w+_cache$|registry_dict$", "scrapinghub/dateparser#985", "dateparser==1.1.4", 10, "30MiB")
def settings_with_the_current_time():
    import dateparser

    def handle(number):
        dateparser.parse("24 august", settings={"RELATIVE_BASE": datetime.datetime.now()})  # leak

    return handle


@case(r"dates\._pattern_cache$", "python-babel/babel#962", "babel==2.9.1", 200, "20MiB")
def date_pattern_from_each_request():
    from babel.dates import format_datetime

    def handle(number):
        format_datetime(datetime.datetime(2007, 4, 1), f"MMM d, y, 'order {number}'", locale="en")  # leak

    return handle


@case("^cause:native", "Unleash/yggdrasil#258", "yggdrasil-engine==0.1.4", 3000, "30MiB")
def feature_flag_metrics():
    from yggdrasil_engine.engine import UnleashEngine

    engine = UnleashEngine()
    return lambda number: engine.count_toggle("new_checkout", True)
