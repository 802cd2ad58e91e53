# staygpu alone, for a Compose project of your own. It finds every container that has an NVIDIA GPU.
# It asks for no GPU itself, so that it starts while the driver is broken.
#   In your file:      include: [staygpu/deploy/sidecar.yaml]
#   Or as an override: see docs/installing.md
services:
  staygpu:
    build: ${STAYGPU_SOURCE:-..}
    image: staygpu:0.3.0
    pull_policy: never # it is built once, and again with `up --build`
    restart: unless-stopped
    logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}
    environment:
      STAYGPU_WATCH: all
      STAYGPU_MODE: ${STAYGPU_MODE:-restart}
      STAYGPU_NOTIFY: ${STAYGPU_NOTIFY:-}
      STAYGPU_HEARTBEAT: ${STAYGPU_HEARTBEAT:-}
      STAYGPU_STUCK_AFTER: ${STAYGPU_STUCK_AFTER:-}
      TZ: ${TZ:-UTC}
    user: "0:0" # opens the socket whatever its group; docs/security.md has a set-up without root
    pid: host # to see each container's devices, who holds VRAM, and whether a request is running
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    ports: ["${STAYGPU_ADDRESS:-127.0.0.1}:11487:11487"]
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # For the guard: systemd's two sockets. A host without systemd gets two empty directories.
      - ${HOST_RUN:-/run}/dbus:/run/dbus:ro
      - ${HOST_RUN:-/run}/systemd:/run/systemd:ro
      - staygpu:/var/lib/staygpu

volumes:
  staygpu:
