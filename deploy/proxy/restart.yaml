# A non-root staygpu that can read, probe and restart one container, and no other. See docs/security.md.
#   In .env: COMPOSE_FILE=compose.yaml:deploy/proxy/restart.yaml
services:
  socket-proxy:
    image: wollomatic/socket-proxy:1.13.1
    restart: unless-stopped
    command:
      - -listenip=0.0.0.0
      - -allowfrom=staygpu
      - -allowGET=(/v1\.\d+)?/(version|info|events|containers/json)
      - -allowGET=/v1\.\d+/containers/${COMPOSE_PROJECT_NAME}-staygpu-1/json
      - -allowGET=/v1\.\d+/containers/${WATCHED:-${COMPOSE_PROJECT_NAME}-ollama-1}/(json|logs|stats)
      - -allowGET=/v1\.\d+/networks/[0-9a-f]{64}
      - -allowPOST=/v1\.\d+/containers/${WATCHED:-${COMPOSE_PROJECT_NAME}-ollama-1}/(exec|restart|start|stop)
      - -allowPOST=/v1\.\d+/exec/[0-9a-f]{64}/start
    user: "0:0" # opens the socket whatever its group
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    networks: [docker-api]
    volumes: ["${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock"]

  staygpu:
    user: "65534:65534"
    depends_on: [socket-proxy]
    environment:
      DOCKER_HOST: tcp://socket-proxy:2375
      STAYGPU_WATCH: servers
      STAYGPU_CONTAINER: ${WATCHED:-ollama}
      STAYGPU_PREFLIGHT: nvml # whoever may create a container owns the host
    networks: [default, docker-api]
    volumes: !override ["staygpu:/var/lib/staygpu"]
    deploy:
      resources:
        reservations:
          # To read the cards, as it may not start a container for that.
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]

networks:
  docker-api: {internal: true}
