"""A pattern for each `format` that JSON Schema defines, and pydantic's for UUIDs. Others are not enforced.

Each pattern keeps to what every validator accepts: no leap seconds, no quoted names in addresses.
"""

_YEAR = r"(?:[1-9]\d{3}|0(?:[1-9]\d\d|0[1-9]\d|00[1-9]))"
_BY_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = rf"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [
        rf"{_GROUP}(?::{_GROUP}){{7}}",
        rf"::(?:{_GROUP}(?::{_GROUP}){{0,6}})?",
        *(rf"(?:{_GROUP}:){{{count}}}:(?:{_GROUP}(?::{_GROUP}){{0,{6 - count}}})?" for count in range(1, 7)),
        rf"(?:(?:{_GROUP}:){{6}}|::(?:{_GROUP}:){{0,5}}|(?:{_GROUP}:){{1,3}}:(?:{_GROUP}:){{0,2}}){_IPV4}",
    ]
)
# A name has at most 253 characters. Validators that know of international names refuse most labels with `--`.
_LABEL_REST = r"(?:[A-Za-z0-9-]{0,39}[A-Za-z0-9])?"
_HOST = rf"(?:[A-Za-z0-9]{_LABEL_REST}\.){{0,5}}[A-Za-z]{_LABEL_REST}"
_IDN_HOST = r"(?:[A-Za-z0-9](?:-?[A-Za-z0-9]){0,19}\.){0,5}[A-Za-z](?:-?[A-Za-z0-9]){0,19}"
_LABEL = r"[A-Za-z0-9](?:-?[A-Za-z0-9]){0,30}"
_ATOM = r"[A-Za-z0-9_%+'-]{1,30}"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM}){{0,3}}@(?:{_LABEL}\.){{1,4}}[A-Za-z]{{2,20}}"

_PLAIN = r"(?:[A-Za-z0-9._~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"
_SEGMENT = rf"(?:{_PLAIN}|[:@])"
_PATH = rf"(?:/{_SEGMENT}*)*"
_AUTHORITY = rf"//(?:(?:{_PLAIN}|:)+@)?(?:{_PLAIN}*|\[(?:{_IPV6})\])(?::\d{{1,5}})?"
_TAIL = rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*:(?:{_AUTHORITY}{_PATH}|/?{_SEGMENT}+{_PATH}){_TAIL}"
_REFERENCE = rf"{_URI}|(?:{_AUTHORITY}{_PATH}|/(?:{_SEGMENT}+{_PATH})?|(?:{_PLAIN}|@)+{_PATH})?{_TAIL}"
_POINTER = r"(?:/(?:[^~/]|~[01])*)*"
_REGEX_ATOM = r"(?:[^\\^$.|?*+()\[\]{}]|\.|\\[dDwWsS\\^$.|?*+()\[\]{}/]|\[\^?(?:a-z|A-Z|0-9|[\w .]|\\[dws.-])+\])"
_REGEX_COUNT = r"(?:[?*+]|\{\d{1,2}\})?"
_REGEX_RUN = rf"(?:{_REGEX_ATOM}{_REGEX_COUNT}|[|^$])*"

FORMATS = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)",
        "email": _EMAIL,
        "idn-email": _EMAIL,
        "hostname": _HOST,
        "idn-hostname": _IDN_HOST,
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        **{
            f"uuid{n}": rf"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)
        },
        "uri": _URI,
        "iri": _URI,
        "uri-reference": _REFERENCE,
        "iri-reference": _REFERENCE,
        "uri-template": r"(?:[A-Za-z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+\*?(?:,\w+\*?)*\})*",
        "json-pointer": _POINTER,
        "relative-json-pointer": rf"\d(?:#|{_POINTER})",
        "regex": rf"{_REGEX_RUN}(?:\({_REGEX_RUN}\){_REGEX_COUNT}{_REGEX_RUN})*",
    }.items()
}
# These patterns allow a few strings that the validator does not, such as an address whose first part is too long.
INEXACT_FORMATS = {FORMATS[name] for name in ("email", "hostname", "idn-hostname", "regex")}
EMAIL, LONGEST_EXACT_EMAIL = FORMATS["email"], 64
