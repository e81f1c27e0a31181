FROM python:3.13-slim

COPY pyproject.toml README.md /src/
COPY lbproxy /src/lbproxy
RUN pip install --no-cache-dir "/src[redis,otel]" && rm -r /src

# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
ENV LBPROXY_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["lbproxy"]
CMD ["serve"]
