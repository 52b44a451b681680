"""Development cases: the original set, which the diagnosis was developed with."""

import gc
import io

from . import case

sessions, clients = {}, {}


@case(r"_attributes_aggregation$", "vectorize-io/hindsight#850", "opentelemetry-sdk==1.40.0", 40)
def tenant_as_metric_attribute():
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    histogram = metrics.get_meter("shop").create_histogram("duration")

    def handle(number):
        histogram.record(0.1, {"tenant": f"secret{number}"})  # leak

    return handle


@case(r"\._metrics$", "perdy/starlette-prometheus#7", "prometheus-client", 40)
def path_as_metric_label():
    import prometheus_client

    histogram = prometheus_client.Histogram("seconds", "Latency", ["path"])

    async def handle(number):
        histogram.labels(f"/secret/{number}").observe(0.1)  # leak

    return handle


@case("cause:native", "Kozea/WeasyPrint#2319", "weasyprint==63.0")
def pdf_rendering():
    from weasyprint import HTML

    return lambda number: HTML(string="<html>Hello world</html>").write_pdf()


@case(r"development_original\.sessions$", "adn8naiagent/F1ReplayTiming#40", "pandas pyarrow")
def cached_data_frames():
    import pandas

    names = [f"driver {row}" for row in range(20_000)]
    content = pandas.DataFrame({"lap": range(20_000), "speed": 0.5, "driver": names}).to_parquet()

    def handle(number):
        sessions[number] = pandas.read_parquet(io.BytesIO(content))  # leak

    return handle


@case("cause:garbage", "codingjoe/django-health-check#701", "boto3")
def session_for_each_request():
    import boto3

    gc.set_threshold(2000, 10, 1000)  # In a large app, full collections are as rare as this.
    return lambda number: boto3.Session("key", "secret", region_name="eu-west-1").client("s3")


@case(r"Gcf\.figs$", "mwang87/MetabolomicsSpectrumResolver#49", "matplotlib")
def unclosed_figures():
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    def handle(number):
        _, axes = pyplot.subplots()  # leak
        axes.plot(range(1000))

    return handle


@case(r"\.handlers$|_handlerList$", "PaddleHQ/paddle-python-sdk#144", "paddle-python-sdk==1.10.0", 200, "12MiB")
def handler_for_each_client():
    from paddle_billing import Client

    def handle(number):
        Client("secret")  # leak

    return handle


@case(r"loggerDict$", "github/annotated-logger#83", "annotated-logger==1.2.4", 100)
def logger_for_each_call():
    from annotated_logger import AnnotatedLogger

    @AnnotatedLogger(log_level=40).annotate_logs()
    def export_invoice(annotated_logger):
        pass

    def handle(number):
        export_invoice()  # leak

    return handle


@case(r"development_original\.clients$", "home-assistant/core#90191", "httpx")
def tls_context_for_each_client():
    import httpx

    async def handle(number):
        clients[number] = httpx.AsyncClient()  # leak

    return handle
