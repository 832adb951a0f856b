// A service behind `lowmark relay`. It answers each order with its total: node service.mjs 8080

import { createServer } from "node:http";
import { json } from "node:stream/consumers";

createServer({ maxHeaderSize: 65536 }, async (request, response) => {
  const order = await json(request).catch(() => null);
  const total = order?.count * order?.cents;
  if (Number.isInteger(total)) {
    response.end(JSON.stringify({ total }));
  } else {
    response.statusCode = 422; // it will never work, so it becomes a dead letter
    response.end();
  }
}).listen(Number(process.argv[2]), "127.0.0.1");
