"""Copy web sites, with at most one request a second to each host.

    python -m http.server --bind 127.0.0.1 8000 &
    python crawler.py crawl http://127.0.0.1:8000/

Kill it at any moment, and run it again: it goes on where it was, and is no faster for the restart.
Each page is a job, and each host a tenant, so a large site holds up no other. It follows links only
within a host. It does not read robots.txt, so give it sites that you may copy.
"""

import hashlib
import time
from contextlib import closing, suppress
from datetime import timedelta
from html.parser import HTMLParser
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.parse import quote, urldefrag, urljoin, urlsplit

import click

import stowq

MAX_PAGE_BYTES = 10_000_000
CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}


class Links(HTMLParser):
    def __init__(self, page: bytes) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


class Crawler:
    def __init__(self, folder: Path, rate: str) -> None:
        # A job's name lasts as long as its result, and that is how a page is known to be done.
        self.app = stowq.Tasks(folder / "jobs", keep_results=timedelta(days=30))
        self.pages = folder / "pages"
        self.pages.mkdir(parents=True, exist_ok=True)
        self.task = self.app.task(
            self.fetch,
            name="fetch",
            tenant_rate_limit=rate,
            tenant_concurrency=1,
            retry=stowq.Retry(attempts=5),
        )

    def visit(self, url: str) -> None:
        """However many pages link to `url`, it gets one job."""
        self.task.using(tenant=host_of(url), job_name=name_of(url)).enqueue(url)

    def fetch(self, url: str) -> None:
        parts = urlsplit(url)
        target = quote(f"{parts.path or '/'}?{parts.query}".rstrip("?"), safe="%/?=&+:;,@")
        # Not urllib, which would follow a redirect at once.
        with closing(CONNECTIONS[parts.scheme](parts.netloc, timeout=30)) as connection:
            connection.request("GET", target, headers={"User-Agent": "stowq-example-crawler"})
            response = connection.getresponse()
            page = response.read(MAX_PAGE_BYTES)
        if response.status == 429 or response.status >= 500:
            raise OSError(f"{url} answered {response.status}")
        links = [location] if (location := response.getheader("Location")) else []
        if response.status == 200:
            (self.pages / name_of(url)).write_bytes(page)
            if response.headers.get_content_type() == "text/html":
                links += Links(page).found
        for link in links:
            with suppress(ValueError):  # It is no URL.
                if host_of(linked := urldefrag(urljoin(url, link)).url) == host_of(url):
                    self.visit(linked)
        click.echo(f"{response.status} {url!a}")

    def run(self) -> None:
        self.app.worker(processes=0, concurrency=16, burst=True).run()
        while self.app.jobs(state="scheduled", limit=1) or self.app.jobs(state="queued", limit=1):
            time.sleep(1)  # A burst does not wait for retries.
            self.app.worker(processes=0, concurrency=16, burst=True).run()


def host_of(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in CONNECTIONS or not parts.hostname:
        raise ValueError(f"{url!r} is not an http or https URL")
    return parts.netloc.lower()


def name_of(url: str) -> str:
    """A URL is another's text, so it is no file name."""
    return hashlib.sha256(url.encode()).hexdigest()


@click.command(help=__doc__.partition("\n")[0])
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("urls", nargs=-1)
@click.option("--rate", default="1/s", show_default=True, help="Requests to each host.")
def main(folder: Path, urls: tuple[str, ...], rate: str) -> None:
    try:
        crawler = Crawler(folder, rate)
        for url in urls:
            crawler.visit(url)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with crawler.app:
        crawler.run()
        failed = crawler.app.jobs(state="dead", limit=1)
    click.echo(f"{len(list(crawler.pages.iterdir()))} pages are in {crawler.pages}")
    if failed:
        raise click.ClickException(f"some pages failed: see `stowq job list {folder / 'jobs'}`")


if __name__ == "__main__":
    main()
