"""moto's S3 server on loopback, behind a layer that counts requests and makes them fail."""

import logging
import socket
import threading
import uuid

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server

KEY, SECRET, TOKEN = "AKIATESTKEY0123", "test-secret-0123456789", "test-token-0123456789"
# Real servers repeat parts of the credentials in their errors.
ERROR = (
    "<Error><Code>{}</Code><AWSAccessKeyId>" + KEY + "</AWSAccessKeyId><T>" + TOKEN + "</T></Error>"
)
ANSWERS = {
    "throttle": ("503 Slow Down", "SlowDown"),
    "error": ("500 Internal Server Error", "InternalError"),
    "deny": ("403 Forbidden", "AccessDenied"),
}


class S3Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._moto = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto's objects are not thread-safe.
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
        )
        self.reset()

    def reset(self):
        """Makes a new bucket, and ends all faults."""
        self.fault = lambda method, path: None
        self.requests, self.faults = [], 0
        self.bucket = f"b{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.bucket)

    def stop(self):
        self._server.shutdown()

    def fail_every_third_request(self, kind):
        self.fault = lambda method, path: kind if len(self.requests) % 3 == 0 else None

    def url(self, folder):
        return f"s3://{self.bucket}/{folder}"

    def objects(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        return {one["Key"]: one["Size"] for page in pages for one in page.get("Contents", [])}

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def download(self, prefix, folder):
        for key in self.objects(f"{prefix}/"):
            path = folder / key.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return folder

    def _answer(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        fault = None
        if "Boto" not in environ.get("HTTP_USER_AGENT", ""):
            self.requests.append((method, path))
            fault = self.fault(method, path)
            self.faults += fault is not None
        if fault in ANSWERS:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            status, code = ANSWERS[fault]
            start_response(status, [("Content-Type", "application/xml")])
            return [ERROR.format(code).encode()]
        if fault == "drop":
            return self._cut(environ, start_response)
        with self._one_at_a_time:
            body = b"".join(self._moto(environ, start_response))
        return self._half_of(body, environ) if fault == "cut" else [body]

    def _cut(self, environ, start_response):
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        start_response("200 OK", [])
        return []

    def _half_of(self, body, environ):
        """The request has taken effect, but its answer breaks off."""
        if body:
            yield body[: len(body) // 2]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
