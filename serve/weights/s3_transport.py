"""Sends boto3's requests for ranges over connections that are cheap to open.

boto3 takes no TLS context, and loads the CAs again for each of its connections. It still signs
these requests, follows their redirects and parses their errors.
"""

import ssl
from pathlib import Path
from typing import Any

import urllib3
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from serve.weights.connections import MAX_CONNECTIONS


class RangeTransport:
    """Handles boto3's `before-send` event."""

    def __init__(self, verify: bool, ca_bundle: str | None, timeout: urllib3.Timeout) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif Path(authorities := ca_bundle or str(get_cert_path(True))).is_dir():
            context.load_verify_locations(capath=authorities)
        else:
            context.load_verify_locations(authorities)
        self._pools = urllib3.PoolManager(
            maxsize=MAX_CONNECTIONS,
            timeout=timeout,
            retries=False,
            ssl_context=context,
            cert_reqs=context.verify_mode,
        )

    def send(self, request: AWSPreparedRequest, **event: object) -> AWSResponse | None:
        """Returns the answer, its body unread, or None to leave a proxied request to boto3."""
        if "https" in get_environ_proxies(request.url):
            return None
        try:
            body = self._pools.urlopen(
                request.method,
                request.url,
                headers=dict(request.headers),
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except urllib3.exceptions.SSLError as error:
            raise exceptions.SSLError(endpoint_url=request.url, error=error) from None
        headers: Any = body.headers  # any mapping will do, whatever the stubs say
        return AWSResponse(request.url, body.status, headers, body)
