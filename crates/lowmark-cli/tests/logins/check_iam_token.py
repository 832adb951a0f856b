"""Signs an MSK token's request again with botocore, and fails unless the two URLs agree.

Arguments: the token, the region, and the key's id, secret and session token, which may be empty.
"""

import base64
import importlib
import sys
from typing import Any
from urllib.parse import parse_qsl, urlsplit

# botocore has no type annotations.
auth, awsrequest, credentials = (
    importlib.import_module(f"botocore.{name}") for name in ("auth", "awsrequest", "credentials")
)


def parts(url: str) -> tuple[str, dict[str, str]]:
    return url.partition("?")[0], dict(parse_qsl(urlsplit(url).query))


def main(token: str, region: str, key_id: str, secret: str, session_token: str) -> None:
    address, query = parts(base64.urlsafe_b64decode(token + "=" * (-len(token) % 4)).decode())
    assert query.pop("User-Agent").startswith("lowmark/")

    def sign_at_the_tokens_time(request: Any) -> None:
        request.context["timestamp"] = query["X-Amz-Date"]
        prepare(request)

    key = credentials.Credentials(key_id, secret, session_token or None)
    signer = auth.SigV4QueryAuth(key, "kafka-cluster", region, expires=900)
    prepare = signer._modify_request_before_signing
    signer._modify_request_before_signing = sign_at_the_tokens_time
    request = awsrequest.AWSRequest(
        method="GET",
        url=f"https://kafka.{region}.amazonaws.com/",
        params={"Action": "kafka-cluster:Connect"},
    )
    signer.add_auth(request)
    assert (address, query) == parts(request.url), (address, query, request.url)


main(*sys.argv[1:])
