"""Limits on requests and connections. docs/limits.md states them."""

MAX_BODY_BYTES = 32 * 2**20  # a million tokens take about 8 MiB as ids, and less as text
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 2**18  # not counting token ids
MAX_PROMPT_CHARACTERS = 2**23
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_CHOICES = 1024  # n times the number of prompts
MAX_PROMPT_TOKENS = 2**23  # over all choices, since each sends its own prompt to a worker
MIN_COUNTED_TOKENS = 2**20  # how far /tokenize and count_tokens count, if that is more than twice the context
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_SALT_LENGTH = 1024
MAX_BIASED_TOKENS = 1024
MAX_IMAGES = 64
MAX_IMAGE_COPIES = 256  # n times the number of images, since each choice sends its own to a worker
MAX_TOTAL_PIXELS = 1_000_000_000
MAX_FETCHED_BYTES = 64 * 2**20
MAX_IMAGE_REDIRECTS = 3
IMAGE_FETCH_SECONDS = 10

LARGE_BODY_BYTES = 2**20
MAX_LARGE_BODIES_BYTES = 512 * 2**20  # of all the large bodies that are arriving, or being decoded and tokenised
LARGE_BODY_GRACE_SECONDS = 10.0  # a large body that is still arriving after this long gives way to a newer one
MAX_IDLE_GRPC_CALLS = 1024  # that have sent no request yet, or that watch the server's health
MAX_OPEN_FILES = 2**16
CLIENT_SILENCE_SECONDS = 60.0  # to send a connection's first head or more of a body, or to read more of a reply
BODY_PROGRESS_BYTES = 2**16  # how much counts as more of a body
GRPC_REQUEST_SECONDS = 300.0  # for a whole message, since gRPC does not tell how much has come
KEEP_ALIVE_SECONDS = 3630.0  # longer than a load balancer's, which would otherwise reuse a connection as it closes
