package secret

// mainBundle is where Debian, Alpine and Arch keep their roots. Trust makes it on other images.
const mainBundle = "/etc/ssl/certs/ca-certificates.crt"

// trustVariables are read by OpenSSL, Go and httpx; requests and pip; curl; git; and Node.js.
var trustVariables = []string{"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"}
