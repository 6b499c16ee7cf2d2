"""Reads a gateway's metrics with Prometheus's own parser."""

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response: httpx.Response):
        assert response.status_code == 200, response.text
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())


def scrape(gw) -> Scrape:
    return Scrape(gw.http.get("/metrics"))


def growth(gw):
    """A function that says how much a metric has grown since this call."""
    before = scrape(gw)
    return lambda name, **labels: scrape(gw)(name, **labels) - before(name, **labels)
