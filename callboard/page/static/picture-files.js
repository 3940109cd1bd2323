// Turns a file into the data URL that the server is sent.

const LONGEST_SIDE = 1568;
const JPEG_QUALITY = 0.92;
const HEAD_BYTES = 64;
/** How the formats begin that the server reads and some browsers do not. */
const SIGNATURES = {
  avif: /^....ftyp(avi[fs]|m[is]f1.{4,40}avi[fs])/s,
  heic: /^....ftyp(he[iv][cxms]|m[is]f1)/s,
  tiff: /^(II[*+]\0|MM\0[*+])/,
  bmp: /^BM.{13}\0\0\0/s,
  jp2: /^(\0\0\0\x0cjP {2}|\xff\x4f\xff\x51)/,
  pnm: /^P[1-6]\s+[#\d]/,
};

/** Gives the `url`, and `undecoded` if the browser had to leave the file as it is. Throws if it is no picture. */
export async function readPicture(file) {
  const image = await createImageBitmap(file).catch(() => null);
  return image ? { url: asJpeg(image) } : { url: await asItIs(file), undecoded: true };
}

/** Such as "TIFF". */
export const formatOf = (url) => url.slice("data:image/".length, url.indexOf(";")).toUpperCase();

/** Upright, on white and no larger than models use, because every later request carries it again. */
function asJpeg(image) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

async function asItIs(file) {
  const head = String.fromCharCode(...new Uint8Array(await file.slice(0, HEAD_BYTES).arrayBuffer()));
  const format = Object.keys(SIGNATURES).find((name) => SIGNATURES[name].test(head));
  if (!format) throw new TypeError("not a picture");
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([file], { type: `image/${format}` }));
  await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }));
  return reader.result;
}
